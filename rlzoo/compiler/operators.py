"""The operators that are left after lowering, and so have C.

Besides ONNX's own, there are these:

Windows     [N, *size, C] -> [N, *positions, *kernel, C]: what a conv or a pool sees, as a view
Dense       x [*batch, *rows, *depth] times weight [*batch, depth, width], plus bias and residual
Scatter     flat data, with updates written or combined at flat indices
Enter       the start of a loop: the carried value, and this round's row of each table
Leave       its end: takes the next carried value, and gives the last
"""

#: C for one element. {0}, {1} and {2} are the operands. In @exp, the @ picks the function for
#: the operands' type. Each keeps NaN, since an action must never be chosen from one.
POINTWISE = {
    "Identity": "{0}",
    "Cast": "{0}",
    "Add": "{0} + {1}",
    "Sub": "{0} - {1}",
    "Mul": "{0} * {1}",
    "Div": "{0} / {1}",
    "Neg": "-{0}",
    "Abs": "@fabs({0})",
    "Sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "Relu": "{0} < 0 ? 0 : {0}",
    "Max": "(({0} > {1}) | ({0} != {0})) ? {0} : {1}",
    "Min": "(({0} < {1}) | ({0} != {0})) ? {0} : {1}",
    "Mod": "@fmod({0}, {1})",
    "Pow": "@pow({0}, {1})",
    "Sigmoid": "1 / (1 + @exp(-{0}))",
    "Softplus": "({0} < 0 ? 0 : {0}) + @log1p(@exp(-@fabs({0})))",
    "Expm1": "@expm1({0})",
    "Round": "@rint({0})",
    **{
        name: f"@{name.lower()}({{0}})"
        for name in (
            *("Exp", "Log", "Sqrt", "Erf", "Floor", "Ceil", "Sin", "Cos", "Tan", "Tanh", "Sinh"),
            *("Cosh", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"),
        )
    },
    "Equal": "{0} == {1}",
    "Less": "{0} < {1}",
    "LessOrEqual": "{0} <= {1}",
    "Greater": "{0} > {1}",
    "GreaterOrEqual": "{0} >= {1}",
    "IsNaN": "{0} != {0}",
    "Where": "{0} ? {1} : {2}",
    "Not": "!{0}",
    "And": "{0} & {1}",
    "Or": "{0} | {1}",
    "Xor": "{0} ^ {1}",
    "BitwiseNot": "~{0}",
    "BitwiseAnd": "{0} & {1}",
    "BitwiseOr": "{0} | {1}",
    "BitwiseXor": "{0} ^ {1}",
    # C does not define a shift by the type's width or more. As in torch, every bit is shifted out.
    "ShiftLeft": "(uint64_t){1} < 8 * sizeof {0} ? (uint64_t){0} << {1} : 0",
    "ShiftRight": "(uint64_t){1} < 8 * sizeof {0} ? {0} >> {1} : {0} >> (8 * sizeof {0} - 1) >> 1",
    "ToBfloat16": "to_bfloat16({0})",
    "RationalTanh": "rational_tanh({0})",
}
#: The file in kernels/ that a pointwise operator needs, if any.
POINTWISE_KERNELS = {"RationalTanh": "rational_tanh.h"}
#: Where whole numbers need other C. They have no NaN, and a division by zero would crash.
POINTWISE_ON_INTEGERS = {
    "Div": "{1} ? {0} / {1} : 0",
    "Mod": "{1} ? {0} % {1} : 0",
    "Abs": "{0} > 0 ? {0} : -{0}",
    "Sign": "{0} > 0 ? 1 : {0} ? -1 : 0",
    "Max": "{0} > {1} ? {0} : {1}",
    "Min": "{0} < {1} ? {0} : {1}",
}
#: Each with the pointwise operator that combines two elements.
REDUCTIONS = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}
#: These only change how the elements of their first input are addressed.
VIEWS = ("Reshape", "Transpose", "Slice", "Expand", "Windows")
#: These call a function in kernels/, or write into parts of one array.
OTHERS = (
    *("Concat", "Dense", "Winograd", "SparseDense", "Gather", "Scatter", "ArgMax", "ArgMin"),
    *("TopK", "CumSum", "Enter", "Leave"),
)
WITH_C = frozenset((*POINTWISE, *REDUCTIONS, *VIEWS, *OTHERS))
