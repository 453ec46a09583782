"""Run as a script by verify.py. Lowers and runs one decoding step of one layer under each layout."""

import json
import math
import sys
import types
from typing import Any

_MOST_WEIGHTS = 500_000_000


def import_mesh_tensorflow() -> tuple[Any, Any]:
    """TensorFlow and Mesh TensorFlow, which asks for two things that TensorFlow has since dropped."""
    import tensorflow.compat.v1 as tf
    from tensorflow.python.framework import ops

    tf.estimator = types.SimpleNamespace(CheckpointSaverListener=object, SessionRunHook=object)
    ops.register_tensor_conversion_function = tf.register_tensor_conversion_function
    import mesh_tensorflow as mtf

    tf.disable_v2_behavior()
    return tf, mtf


def build_step(mtf: Any, mesh: Any, sizes: dict[str, int]) -> tuple[Any, float]:
    """One layer's mean logit, and its right value. Each weight is the constant that makes a product an average."""
    batch, embd, heads, features, hidden, vocab, memory, sequence = (mtf.Dimension(*pair) for pair in sizes.items())

    def project(x: Any, inputs: list[Any], outputs: list[Any]) -> Any:
        weight = mtf.constant(mesh, 1 / math.prod(axis.size for axis in inputs), inputs + outputs)
        return mtf.einsum([x, weight], reduced_dims=inputs)

    x = mtf.ones(mesh, [batch, sequence, embd])
    cache = mtf.ones(mesh, [batch, heads, memory, features])
    queries = project(x, [embd], [heads, features])
    scores = mtf.einsum([queries, cache], reduced_dims=[features])
    attended = mtf.einsum([mtf.softmax(scores, memory), cache], reduced_dims=[memory])
    x += project(attended, [heads, features], [embd])
    expanded = project(x, [embd], [hidden])
    x += project(expanded, [hidden], [embd])
    return mtf.reduce_mean(project(x, [embd], [vocab])), 4.0


def judge(tf: Any, mtf: Any, case: dict[str, Any]) -> str | None:
    """Mesh TensorFlow's error for a case, or None if it computes the right value."""

    def lower(sizes: dict[str, int]) -> tuple[Any, float]:
        graph = mtf.Graph()
        mesh = mtf.Mesh(graph, "mesh")
        result, expected = build_step(mtf, mesh, sizes)
        placement = mtf.placement_mesh_impl.PlacementMeshImpl(shape, case["layout"], ["device:CPU:0"] * devices)
        return mtf.Lowering(graph, {mesh: placement}).export_to_tf_tensor(result), expected

    try:
        shape = mtf.convert_to_shape(case["mesh_shape"])
        sizes = case["sizes"]
        devices = case["devices"] or shape.size
        with tf.Graph().as_default():
            output, expected = lower(sizes)
            # One machine plays every device. Where it cannot hold them all, it runs sizes that divide alike.
            if devices * sizes["embd"] * (sizes["vocab"] + 3 * sizes["intermediate_expanded"]) > _MOST_WEIGHTS:
                output, expected = lower({name: math.gcd(size, shape.size) for name, size in sizes.items()})
            # Folding constants would build every weight in the graph itself.
            settings = tf.ConfigProto()
            settings.graph_options.rewrite_options.disable_meta_optimizer = True
            settings.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
            with tf.Session(config=settings) as session:
                value = float(session.run(output))
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:300]}"
    return None if math.isclose(value, expected, rel_tol=1e-2) else f"it computed {value}, not {expected}"


if __name__ == "__main__":
    modules = import_mesh_tensorflow()
    print(json.dumps([judge(*modules, case) for case in json.load(sys.stdin)]))
