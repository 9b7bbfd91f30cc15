"""Small files with the notes that PyTorch's dynamo exporter writes."""

from ...support import parse


def exported(text, state, calls=None, folded=None, users=None, lines=None, **weights):
    """`state` maps a name to its kind, and `calls` a node's output to `name: function(arguments)`.

    `users` maps a call to its number of users if that is not 1, and `lines` to its source line.
    """
    model = parse(text, **weights)
    model.producer_name = "pytorch"
    signature = (
        f"{kind[0].lower()}_{name.replace('.', '_')}: {kind} target='{name}'"
        for name, kind in state.items()
    )
    model.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature", value="\n".join(signature)
    )
    for node in model.graph.node:
        if call := (calls or {}).get(node.output[0]):
            name, _, rest = call.partition(": ")
            function, _, arguments = rest.partition("(")
            node.metadata_props.add(
                key="pkg.torch.onnx.fx_node",
                value=f"%{name} : [num_users={(users or {}).get(name, 1)}] = call_function[target="
                f"torch.ops.aten.{function}.default](args = ({arguments}, kwargs = {{}})",
            )
            if line := (lines or {}).get(name):
                trace = f'File "net.py", line 7, in forward\n    {line}'
                node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
    for name, sources in (folded or {}).items():
        entry = model.graph.value_info.add(name=name)
        entry.type.tensor_type.elem_type = 1
        entry.metadata_props.add(key="pkg.onnxscript.optimizer.folded_from", value=str(sources))
    return model
