"""A trace as Neuronpedia's graph JSON, which its viewer of attribution graphs reads."""

import json

from neuroncat.catalog.bags.neuronpedia import model_id
from neuroncat.catalog.traces import LOGIT, Node, Trace

FEATURE_TYPES = {"token": "embedding", "head": "attention head", "unit": "mlp neuron"}


def neuronpedia_graph(trace: Trace) -> str:
    """A fold becomes a supernode. The viewer puts a node by its layer and position, with tokens in layer E."""
    ids = {node.node: _node_id(node) for node in trace.nodes}
    last, top = len(trace.tokens) - 1, trace.run.layers
    ids[LOGIT] = f"{top}_logit_{last}"
    types = FEATURE_TYPES | ({"unit": "dictionary feature"} if trace.run.dictionary else {})
    nodes = [
        {
            "node_id": ids[node.node],
            "jsNodeId": ids[node.node],
            "feature": node.position if node.number is None else node.number,
            "layer": "E" if node.layer is None else str(node.layer),
            "ctx_idx": node.position,
            "feature_type": types[node.kind],
            "clerp": f"{node.node}: {trace.words(node)}",
            "activation": node.activation,
        }
        for node in trace.nodes
    ]
    lead = {"node_id": ids[LOGIT], "jsNodeId": ids[LOGIT], "feature": 0, "layer": str(top), "ctx_idx": last}
    lead |= {"feature_type": "logit", "clerp": f"{trace.token!r} over {trace.rival}", "is_target_logit": True}
    supernodes = [
        [trace.words(members[0]), *(ids[node.node] for node in members)]
        for members in trace.folds().values()
        if len(members) > 1
    ]
    graph = {
        "metadata": {
            "slug": f"neuroncat-{trace.experiment}",
            "scan": model_id(trace.run),
            "prompt": "".join(trace.tokens),
            "prompt_tokens": trace.tokens,
            "info": {"description": f"{trace.run.run}: {trace.headline}", "generator": {"name": "neuroncat"}},
        },
        "qParams": {"pinnedIds": list(ids.values()), "supernodes": supernodes, "linkType": "both"},
        "nodes": [*nodes, lead],
        "links": [edge | {end: ids[edge[end]] for end in ("source", "target")} for edge in trace.edges],
    }
    return json.dumps(graph, indent=2, ensure_ascii=False) + "\n"


def _node_id(node: Node) -> str:
    if node.kind == "token":
        return f"E_{node.position}_{node.position}"
    return f"{node.layer}_{'h' * (node.kind == 'head')}{node.number}_{node.position}"
