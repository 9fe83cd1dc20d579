"""From a writer's layers to a spec as a person would have written it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from convgen.frontends.importing.detection import with_counts
from convgen.frontends.importing.dtypes import state_types
from convgen.frontends.importing.extents import batch_axis
from convgen.frontends.importing.patterns import recognise_patterns
from convgen.frontends.importing.promises import size_keys
from convgen.frontends.importing.symbols import NeedsFixedBatch
from convgen.frontends.importing.values import Value
from convgen.frontends.importing.writer import SpecWriter, Table, as_in_spec
from convgen.frontends.spec.activations import ACTIVATIONS
from convgen.frontends.spec.registry import LAYERS
from convgen.frontends.spec.sizes import batches_of
from convgen.ir.dtypes import Array
from convgen.ir.shapes import Range, is_open


@dataclass(frozen=True)
class Written:
    tables: Table
    weights: dict[str, Array]

    @property
    def batches(self) -> Range:
        return batches_of(self.tables.get("sizes", {}))


def finish(writer: SpecWriter, outputs: Value | Mapping[str, Value]) -> Written:
    """A call of the net returns a dict if `outputs` is one. Its names must have been reserved."""
    if any(map(writer.pads, outputs.values() if isinstance(outputs, Mapping) else [outputs])):
        outputs = with_counts(writer, outputs if isinstance(outputs, Mapping) else {"output": outputs})
    named = outputs if isinstance(outputs, Mapping) else {"output": outputs}
    if writer.batch and any(batch_axis(value.shape) is None for value in named.values()):
        raise NeedsFixedBatch
    ends: dict[str, str] = {}
    for name, value in named.items():
        with writer.giving(writer.stated_type(value)):
            ends[name] = writer.held(value, value.shape or (1,))
    layers = _needed(recognise_patterns(writer), set(ends.values()))
    dropped = [rule for name, own in writer.symbols.layer_rules.items() if name not in layers for rule in own]
    types = state_types(writer, layers)
    _fold_activations(writer, layers, ends)
    if isinstance(outputs, Mapping) or not layers:
        layers = _with_output_names(layers, ends)

    shapes = {name: [str(n) if is_open(n) else n for n in shape] for name, shape in writer.inputs.items()}
    tables: Table = shapes if list(shapes) == ["input"] else {"inputs": shapes}
    if isinstance(outputs, Mapping):
        tables["outputs"] = list(outputs)
    tables |= types | size_keys(writer.symbols.sizes, [*dropped, *writer.symbols.rules])
    if not writer.batch:
        tables["fixed_batch"] = True
    previous = [next(iter(writer.inputs)) if len(writer.inputs) == 1 else None, *layers]
    tables["layers"] = list(map(_shortened, layers, layers.values(), previous))

    prefixes = (table["weights"] for table in layers.values() if "weights" in table)
    weights = {f"{p}.{suffix}": array for p in prefixes for suffix, array in writer.weights[p].items()}
    return Written(tables, weights)


def _reads(table: Table) -> list[str]:
    return [*table["from"], *([table["indices"]] if "indices" in table else [])]


def _needed(layers: dict[str, Table], needed: set[str]) -> dict[str, Table]:
    for name in reversed(layers):
        if name in needed:
            needed.update(_reads(layers[name]))
    return {name: dict(table) for name, table in layers.items() if name in needed}


def _fold_activations(writer: SpecWriter, layers: dict[str, Table], ends: dict[str, str]) -> None:
    """An activation that is the only reader of a layer becomes that layer's `activation` key."""
    uses = Counter([*(source for table in layers.values() for source in _reads(table)), *ends.values()])
    folded: dict[str, str] = {}
    for name, table in list(layers.items()):
        sources = table["from"]
        alone = table["op"] in ACTIVATIONS and uses[sources[0]] == 1 and sources[0] in layers
        if (
            alone
            and (dtype := writer.type_of(name)).numpy == writer.type_of(sources[0]).numpy
            and not dtype.is_integer
        ):
            keys = {key: value for key, value in layers.pop(name).items() if key not in ("from", "dtype")}
            layers[sources[0]]["activation"] = keys if len(keys) > 1 else keys["op"]
            folded[name] = sources[0]
        else:
            table["from"] = [folded.get(source, source) for source in sources]
    ends.update({name: folded.get(layer, layer) for name, layer in ends.items()})


def _with_output_names(layers: dict[str, Table], ends: dict[str, str]) -> dict[str, Table]:
    renamed = {layer: name for name, layer in ends.items() if layer in layers}
    copies: dict[str, Table] = {
        name: {"op": "identity", "from": [layer]}
        for name, layer in ends.items()
        if name not in (layer, renamed.get(layer))
    }
    tables = {renamed.get(name, name): table for name, table in layers.items()} | copies
    for table in tables.values():
        if "indices" in table:
            table["indices"] = renamed.get(table["indices"], table["indices"])
        table["from"] = [renamed.get(source, source) for source in table["from"]]
    return tables


def _shortened(name: str, table: Table, previous: str | None) -> Table:
    """Without the keys that say what the default is."""
    op = table["op"]
    fields = (ACTIVATIONS[op] if op in ACTIVATIONS else LAYERS[op]).model_fields
    defaults = {key: field.default for key, field in fields.items()} | {"weights": name, "from": [previous]}
    kept = {
        k: v
        for k, v in as_in_spec(table).items()
        if defaults.get(k) not in (v, (v,)) and (k, v) != ("from", [])
    }
    return {"name": name, "op": op, **kept}
