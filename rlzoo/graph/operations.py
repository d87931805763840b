"""What each operation does, by name.

Lower-case names are torch's, as `TorchCall.name` has them. Capitalised ones are ONNX's.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Operations that only move the values of their first argument

RESHAPES = _names("""
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze atleast_1d atleast_2d
    Reshape Flatten Squeeze Unsqueeze
""")
COPIES = _names("contiguous clone detach data alias cpu as_tensor tensor requires_grad Identity")
CASTS = _names("to type type_as float double half Cast CastLike")
TRANSPOSES = _names("permute transpose T mT movedim moveaxis swapaxes Transpose")
SLICES = _names("""
    getitem select slice narrow split split_with_sizes tensor_split chunk unbind gather
    Slice Split Gather
""")
REPEATS = _names("expand expand_as broadcast_to broadcast_tensors repeat tile Expand Tile")
#: These give the same values in the same order.
KEEP_ORDER = RESHAPES | COPIES | CASTS
MOVES = KEEP_ORDER | TRANSPOSES | SLICES | REPEATS
#: These put the values of all their arguments side by side.
JOINS = _names("cat concat concatenate stack hstack Concat")

# Layers

CONVS = _names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
#: Each recurrent layer and cell, with the gates or the activation that it uses.
RECURRENT = {
    **dict.fromkeys(("lstm", "lstm_cell", "mkldnn_rnn_layer"), "lstm"),
    **dict.fromkeys(("gru", "gru_cell"), "gru"),
    **dict.fromkeys(("rnn_tanh", "rnn_tanh_cell"), "tanh"),
    **dict.fromkeys(("rnn_relu", "rnn_relu_cell"), "relu"),
}
ACTIVATIONS = _names("""
    relu relu6 leaky_relu prelu rrelu elu selu celu gelu silu mish glu threshold sin erf
    tanh sigmoid log_sigmoid softplus softsign hardtanh hardsigmoid hardswish
    tanhshrink softshrink hardshrink
    Relu LeakyRelu PRelu Elu Selu Celu Gelu Mish
    Tanh Sigmoid Softplus Softsign HardSigmoid HardSwish
""")

# Arithmetic on each value alone

ADDS = _names("add radd iadd")
SUBTRACTS = _names("sub isub")
MULTIPLIES = _names("mul rmul imul")
DIVIDES = _names("div truediv idiv itruediv")
CLIPS = _names("clamp clip")
#: With a constant as any other operand, these scale and shift.
AFFINE = ADDS | SUBTRACTS | MULTIPLIES | DIVIDES | {"rsub", "neg"}

# Random samples

NORMAL_SAMPLES = _names("normal randn randn_like RandomNormal RandomNormalLike")
UNIFORM_SAMPLES = _names("rand rand_like RandomUniform RandomUniformLike")
SAMPLES = (
    NORMAL_SAMPLES
    | UNIFORM_SAMPLES
    | _names("multinomial bernoulli sample_dirichlet Multinomial Bernoulli")
)

# Where values leave torch

#: These give a NumPy array or Python numbers.
TO_HOST = _names("numpy array item tolist dlpack __int__ __float__ __index__")
#: These give the bool that an `if` decides by.
TRUTH_TESTS = _names("__bool__ is_nonzero equal allclose")

# Arguments that give only a shape or a dtype

IGNORE_FIRST_VALUES = _names("""
    zeros_like ones_like empty_like full_like rand_like randn_like
    new new_zeros new_ones new_empty new_empty_strided new_full new_tensor
    Shape Size RandomNormalLike RandomUniformLike
""")
READ_ONLY_FIRST_VALUES = _names("expand_as view_as reshape_as type_as to Expand Reshape CastLike")
