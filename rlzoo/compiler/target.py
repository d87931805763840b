"""What the C is written for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """The default is plain C99, for any processor. With vectors it needs GCC or clang."""

    #: The float32 values in one vector register.
    lanes: int = 1
    registers: int = 16
    #: Whether one instruction sums products of bytes into 32 bits, as with VNNI.
    dot_int8: bool = False
    #: Whether one instruction sums products of bfloat16 values into float32.
    dot_bfloat16: bool = False

    @property
    def portable(self) -> bool:
        return self.lanes == 1

    @classmethod
    def from_macros(cls, macros: set[str]) -> "Target":
        """For a compiler that predefines these names."""
        if {"__AVX512F__", "__AVX512BW__"} <= macros:
            return cls(16, 32, "__AVX512VNNI__" in macros, "__AVX512BF16__" in macros)
        if "__AVX2__" in macros:
            return cls(8, 16, "__AVXVNNI__" in macros)
        return cls(4, 32 if "__aarch64__" in macros else 16)


PORTABLE = Target()
