"""A video of one episode for each policy, side by side, written frame by frame.

Each policy is filmed into a file of its own, and the files are then joined. So no frames pile up in
memory, and no two OpenGL contexts are in use at a time.
"""

import ctypes.util
import itertools
import math
import os
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from rlzoo.envs.adapters import Env, failing_as
from rlzoo.envs.recipe import EnvRecipe
from rlzoo.errors import RlzooError, require_extra
from rlzoo.evaluation.environments import close_env
from rlzoo.evaluation.episodes import EpisodeWrapper, Player, Setup
from rlzoo.files import atomic_write, require_writable

MOST_PANELS = 9
#: The most frames a second, and the longer side of a panel in pixels.
_FORMATS = {".mp4": (60, 480), ".gif": (25, 320)}
_GAP, _HOLD_SECONDS = 4, 1.0
_DARK, _BRIGHT, _DIM = (24, 26, 30), (245, 245, 245), (175, 182, 192)
# One palette for each frame. One for the whole film would have ffmpeg hold all frames.
_GIF_FILTER = (
    "split[a][b];[a]palettegen=128:stats_mode=single[p];[b][p]paletteuse=new=1:dither=none"
)


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise RlzooError(f"cannot write {path}: a video's name must end in .mp4 or .gif.")
    require_extra("video", "--video", "imageio_ffmpeg", "PIL", "pygame")
    require_writable(path)


def draw_without_display() -> None:
    """Call it before MuJoCo is imported, which is when that chooses its way to OpenGL."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        for library, name in (("OSMesa", "osmesa"), ("EGL", "egl")):
            if ctypes.util.find_library(library):
                os.environ.setdefault("MUJOCO_GL", name)


def filmable(recipe: EnvRecipe) -> EnvRecipe:
    """The recipe for an environment that renders frames. Raises if it cannot."""
    rendering = replace(recipe, arguments={**recipe.arguments, "render_mode": "rgb_array"})
    try:
        env = rendering()
    except RlzooError:
        # A user's environment may take no such argument, and render frames all the same.
        rendering, env = recipe, recipe()
    with failing_as("reset the environment"):
        env.reset(seed=0)
    _frame(env)
    if rendering is not recipe:
        close_env(env)
    return rendering


def save_video(
    panels: Sequence[tuple[str, Setup, EpisodeWrapper]],
    seed: int,
    path: Path,
    tick: Callable[[int, int], None],
) -> None:
    """Replay the episode of `seed` for each (title, setup, perturbation).

    `tick` takes the number of panels that are done, and the steps of the current one.
    """
    most_fps, size = _FORMATS[path.suffix.lower()]
    with tempfile.TemporaryDirectory() as folder, atomic_write(path) as scratch:
        clips = [Path(folder, f"{number}.mp4") for number in range(len(panels))]
        for number, ((title, setup, perturb), clip) in enumerate(zip(panels, clips, strict=True)):
            with ExitStack() as stack:
                camera = _Camera(title, clip, most_fps, size, stack)
                player = stack.enter_context(closing(Player(setup)))
                player.play(
                    [seed],
                    lambda result: None,
                    lambda env: camera.around(perturb(env), setup.max_steps),  # noqa: B023
                    lambda steps: tick(number, steps),  # noqa: B023
                )
        with ExitStack() as stack:
            _join(clips, scratch, camera.fps, stack)


class _Camera:
    """Films one episode into `clip`, under a caption with its title, step and return."""

    def __init__(self, title: str, clip: Path, most_fps: int, size: int, stack: ExitStack) -> None:
        self._title, self._clip, self._most_fps, self._size = title, clip, most_fps, size
        self._stack = stack
        self._write: Callable[[np.ndarray], None] | None = None
        self._steps, self._total, self._every, self.fps = 0, 0.0, 1, 30.0

    def around(self, env: Env, max_steps: int | None) -> Env:
        if max_steps:
            env = gymnasium.wrappers.TimeLimit(env, max_steps)
        steps_per_second = env.metadata.get("render_fps") or 30
        self._every = math.ceil(steps_per_second / self._most_fps)
        self.fps = steps_per_second / self._every
        return _Filmed(env, self)

    def on_step(self, env: Env, reward: float, ending: str) -> None:
        self._steps, self._total = self._steps + 1, self._total + reward
        if ending or self._steps % self._every == 0:
            self.shoot(env, ending)

    def shoot(self, env: Env, ending: str = "") -> None:
        total = f"{self._total:z,.0f}" if abs(self._total) >= 100 else f"{self._total:z.3g}"
        status = f"{ending or 'step'} {self._steps:,}", f"return {total}"
        panel = _panel(_frame(env), self._size, self._title, *status)
        if self._write is None:
            options = ["-crf", "8", "-preset", "ultrafast"]
            writer = _writer(self._clip, panel, self.fps, "libx264", "yuv444p", options)
            self._write = self._stack.enter_context(writer)
        self._write(panel)


class _Filmed(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, camera: _Camera) -> None:
        super().__init__(env)
        self._camera = camera

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options)
        self._camera.shoot(self.env)
        return result

    def step(self, action: Any) -> Any:
        _, reward, terminated, truncated, _ = result = self.env.step(action)
        ending = "time is up at step" if truncated else ""
        ending = "ended at step" if terminated else ending
        self._camera.on_step(self.env, float(reward), ending)
        return result


def _frame(env: Env) -> np.ndarray:
    try:
        with failing_as("render the environment"):
            frame = np.asarray(env.render())
    except RlzooError as error:
        if "mujoco" in str(type(env.unwrapped)).lower():
            raise RlzooError(
                f"{error}\nWithout a display, MuJoCo needs OSMesa or EGL: apt install libosmesa6"
            ) from error
        raise
    if frame.ndim != 3 or frame.shape[2] not in (3, 4):
        raise RlzooError(
            "--video needs an environment whose render() returns an RGB picture, as with "
            "render_mode='rgb_array'."
        )
    return frame[..., :3].astype(np.uint8)


def _panel(frame: np.ndarray, size: int, title: str, left: str, right: str) -> np.ndarray:
    """The frame with its longer side at `size`, under a caption of two lines."""
    from PIL import Image, ImageDraw, ImageFont

    scale = size / max(frame.shape[:2])
    height, width = (max(2 * round(side * scale / 2), 2) for side in frame.shape[:2])
    # Small frames are pixel art, which should stay sharp.
    method = Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.LANCZOS
    picture = Image.fromarray(frame).resize((width, height), method)
    letters = 10 + size // 80
    margin, caption, full_width = letters // 2, 2 * round(1.6 * letters), max(width, 3 * size // 4)
    panel = Image.new("RGB", (full_width, caption + height), _DARK)
    panel.paste(picture, ((full_width - width) // 2, caption))
    draw, font = ImageDraw.Draw(panel), ImageFont.load_default(letters)
    while draw.textlength(title, font) > full_width - 2 * margin and len(title) > 4:
        title = "..." + title[4:]
    draw.text((margin, 0.3 * caption), title, _BRIGHT, font, "lm")
    draw.text((margin, 0.73 * caption), left, _DIM, font, "lm")
    draw.text((full_width - margin, 0.73 * caption), right, _BRIGHT, font, "rm")
    return np.asarray(panel)


def _join(clips: list[Path], path: Path, fps: float, stack: ExitStack) -> None:
    """Lay the clips out in a grid. One that has ended keeps its last frame."""
    readers = [stack.enter_context(closing(_frames(clip))) for clip in clips]
    shown = [next(reader) for reader in readers]
    height, width = (max(frame.shape[axis] for frame in shown) + _GAP for axis in (0, 1))
    columns = len(clips) if len(clips) <= 3 else math.ceil(math.sqrt(len(clips)))
    rows = math.ceil(len(clips) / columns)
    canvas = np.full((rows * height - _GAP, columns * width - _GAP, 3), _DARK, np.uint8)
    if path.suffix.lower() == ".gif":
        writer = _writer(path, canvas, fps, "gif", "pal8", ["-vf", _GIF_FILTER])
    else:
        options = ["-crf", "20", "-preset", "veryfast", "-movflags", "+faststart"]
        writer = _writer(path, canvas, fps, "libx264", "yuv420p", options)
    write = stack.enter_context(writer)
    for frames in itertools.chain([shown], itertools.zip_longest(*readers)):
        for number, frame in enumerate(frames):
            if frame is not None:
                top, left = number // columns * height, number % columns * width
                canvas[top : top + frame.shape[0], left : left + frame.shape[1]] = frame
        write(canvas)
    for _ in range(round(_HOLD_SECONDS * fps)):
        write(canvas)


def _frames(clip: Path) -> Generator[np.ndarray, None, None]:
    import imageio_ffmpeg

    with closing(imageio_ffmpeg.read_frames(str(clip))) as reader:
        width, height = next(reader)["size"]
        for data in reader:
            yield np.frombuffer(data, np.uint8).reshape(height, width, 3)


@contextmanager
def _writer(
    path: Path, like: np.ndarray, fps: float, codec: str, pixels: str, options: list[str]
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that appends a frame of the shape of `like`."""
    import imageio_ffmpeg

    writer = imageio_ffmpeg.write_frames(
        str(path),
        like.shape[1::-1],
        pix_fmt_out=pixels,
        fps=fps,
        quality=None,
        codec=codec,
        macro_block_size=2,
        ffmpeg_log_level="error",
        output_params=options,
    )
    with closing(writer):
        writer.send(None)
        yield lambda frame: writer.send(frame.tobytes())
