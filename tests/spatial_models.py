"""Models with many nodes side by side, so that one compilation tests many attributes."""

from helpers import parse


def call(op, inputs, **attributes):
    """A node in ONNX's text syntax, without its outputs."""
    listed = ", ".join(f'{k}="{v}"' if isinstance(v, str) else f"{k}={v}" for k, v in attributes.items())
    return f"{op}<{listed}>({inputs})" if listed else f"{op}({inputs})"


def side_by_side(inputs, calls, opset=21, *, results=1, **weights):
    """Each call's results are outputs of the model."""
    names = [", ".join(f"y{i}_{j}" for j in range(results)) for i in range(len(calls))]
    body = "\n".join(f"{outputs} = {text}" for outputs, text in zip(names, calls, strict=True))
    return parse(f"g ({inputs}) => ({', '.join(names)}) {{ {body} }}", opset, **weights)
