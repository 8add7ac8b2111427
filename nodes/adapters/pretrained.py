"""How a transformers or PEFT model would be saved. The libraries are asked, with stand-in tensors."""

import json
import sys
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import msgspec

from ...protocol.layout import TensorSpec
from ...protocol.pretrained import MOST_PRETRAINED_BYTES, Pretrained
from .arrays import dtype_name, is_a
from .base import Adapter

_PEFT_PREFIX = "base_model.model."


class NotExportableError(Exception):
    """Its text is the obstacle."""


def describe_pretrained(adapter: Adapter) -> bytes | None:
    """None unless the model is, or holds, just one such model. It never raises, so that training goes on."""
    if not ("transformers" in sys.modules and is_a(adapter.model, "torch.nn", "Module")):
        return None
    if not (found := _outermost(adapter.model)):
        return None
    try:
        encoded = msgspec.msgpack.encode(_describe(adapter, *found))
        if len(encoded) <= MOST_PRETRAINED_BYTES:
            return encoded
        obstacle = (
            f"its config and names take {len(encoded):,} bytes, and {MOST_PRETRAINED_BYTES:,} are stored"
        )
    except NotExportableError as error:
        obstacle = str(error)
    except Exception as error:  # these are the libraries' insides, which change
        obstacle = f"asking how it is saved raised {error!r:.200}"
    return msgspec.msgpack.encode(Pretrained(obstacle=obstacle))


def _outermost(model: Any) -> tuple[str, Any] | None:
    """With the prefix of its tensors' names."""
    from .torch_modules import modules_of

    found = [
        (prefix, module)
        for prefix, module in modules_of(model)
        if _is_peft(module) or is_a(module, "transformers.modeling_utils", "PreTrainedModel")
    ]
    return found[0] if found and all(prefix.startswith(found[0][0]) for prefix, _ in found) else None


def _is_peft(model: object) -> bool:
    return is_a(model, "peft.peft_model", "PeftModel")


def _describe(adapter: Adapter, prefix: str, model: Any) -> Pretrained:
    tensors = {n.removeprefix(prefix): t for n, t in adapter.tensors().items() if n.startswith(prefix)}
    staying = {*adapter.frozen, *adapter.excluded}
    if _is_peft(model) or getattr(model, "peft_config", None):
        travelling = [n for n in tensors if prefix + n not in staying and prefix + n not in adapter.aliases]
        pretrained, names = _of_adapter(model, tensors, travelling)
    else:
        pretrained, names = _of_whole_model(model, tensors)
    for on_disk, own in names.items():
        name = prefix + own
        if name in adapter.excluded:
            raise NotExportableError(f"its {name!r} was excluded, and so stayed with each worker")
        if name in staying:
            pretrained.frozen[on_disk] = TensorSpec(name, dtype_name(tensors[own]), (*tensors[own].shape,))
        else:
            pretrained.tensors[on_disk] = name
    return pretrained


def _stand_ins(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """They have no values, so nothing is copied, or gathered from other processes."""
    empty = sys.modules["torch"].empty
    return {name: empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in tensors.items()}


# A whole model


def _of_whole_model(model: Any, tensors: Mapping[str, Any]) -> tuple[Pretrained, dict[str, str]]:
    """With the tensors' names, by those on disk."""
    if getattr(model, "hf_quantizer", None):
        raise NotExportableError("it is quantized")
    _require_as_configured(model, tensors)
    config = json.loads(model.config.to_json_string())
    config.pop("transformers_weights", None)  # the name of the file that it was loaded from
    config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
    config["dtype"] = str(model.dtype).removeprefix("torch.")
    pretrained = Pretrained(config=_as_json(config))
    if model.can_generate() and model.generation_config:
        generation = json.loads(model.generation_config.to_json_string())
        generation.pop("compile_config", None)
        pretrained.generation_config = _as_json(generation)
    unsaved = {*_tied(model, tensors), *(model._keys_to_ignore_on_save or ())}
    return pretrained, _renamed(model, {name: t for name, t in tensors.items() if name not in unsaved})


def _require_as_configured(model: Any, tensors: Mapping[str, Any]) -> None:
    """Loading builds the model from its config, and leaves random whatever the file then lacks."""
    kinds = (each for each in type(model).__mro__ if not each.__name__.startswith("FSDP"))
    if not (kind := next(kinds)).__module__.startswith("transformers."):
        return  # the script's own class may take other arguments, or do anything
    with sys.modules["torch"].device("meta"):
        built = {name: tuple(t.shape) for name, t in kind(deepcopy(model.config)).state_dict().items()}
    if differing := built.items() ^ {(name, tuple(t.shape)) for name, t in tensors.items()}:
        raise NotExportableError(f"its {min(differing)[0]!r} is not as its config would build it")


def _tied(model: Any, tensors: Mapping[str, Any]) -> list[str]:
    """Those that loading ties again. Any other tensor is written under each of its names."""
    expand = getattr(model, "get_expanded_tied_weights_keys", None)
    ties = expand(all_submodels=True) if expand else {}
    return [
        name for name, source in ties.items() if name != source and tensors.get(name) is tensors.get(source)
    ]


def _renamed(model: Any, tensors: Mapping[str, Any]) -> dict[str, str]:
    """A tensor that saving would split or fuse keeps its form and its name, which loading accepts too."""
    stand_ins = _stand_ins(tensors)
    revert = getattr(sys.modules.get("transformers.core_model_loading"), "revert_weight_conversion", None)
    saved = revert(model, dict(stand_ins)) if revert else stand_ins
    on_disk = {id(tensor): name for name, tensor in saved.items()}
    for name, tensor in stand_ins.items():
        if id(tensor) not in on_disk and name in saved and saved[name].shape == tensor.shape:
            raise NotExportableError(f"loading would rearrange the values of its {name!r}")
    return {on_disk.get(id(tensor), name): name for name, tensor in stand_ins.items()}


# An adapter


def _of_adapter(
    model: Any, tensors: Mapping[str, Any], travelling: list[str]
) -> tuple[Pretrained, dict[str, str]]:
    # The second case is a transformers model that holds the adapter itself.
    active = model.active_adapters if _is_peft(model) else list(model.peft_config)
    if len(active) != 1:
        raise NotExportableError(f"it has {len(active)} adapters, and a folder holds one")
    config = model.peft_config[active[0]]
    if config.is_prompt_learning and getattr(config, "modules_to_save", None):
        raise NotExportableError("it has both a prompt and modules_to_save")
    names = _prompt(tensors, active[0]) if config.is_prompt_learning else _layers(model, tensors, active[0])
    # PEFT would leave out a trained tensor of the base model, but it does load one.
    covered = {id(tensors[name]) for name in names.values()}
    for name in travelling:
        if id(tensors[name]) not in covered and model.peft_config.keys().isdisjoint(name.split(".")):
            if config.is_prompt_learning:
                raise NotExportableError(f"its {name!r} is trained, but is no part of the prompt")
            names[name] = name
    prefix = "" if _is_peft(model) else _PEFT_PREFIX
    pretrained = Pretrained(adapter_config=_adapter_config(model, config))
    return pretrained, {prefix + on_disk: name for on_disk, name in names.items()}


def _layers(model: Any, tensors: Mapping[str, Any], adapter: str) -> dict[str, str]:
    stand_ins = _stand_ins(tensors)
    names = {id(tensor): name for name, tensor in stand_ins.items()}
    saved = sys.modules["peft"].get_peft_model_state_dict(
        model, stand_ins, adapter, save_embedding_layers=False
    )
    if computed := [name for name, tensor in saved.items() if id(tensor) not in names]:
        raise NotExportableError(f"PEFT computes its {computed[0]!r} when it saves")
    return {name: names[id(tensor)] for name, tensor in saved.items()}


def _prompt(tensors: Mapping[str, Any], adapter: str) -> dict[str, str]:
    encoder = f"prompt_encoder.{adapter}."
    if [name for name in tensors if name.startswith(encoder)] != [table := encoder + "embedding.weight"]:
        raise NotExportableError("PEFT runs its prompt's encoder when it saves")
    return {"prompt_embeddings": table}


def _adapter_config(model: Any, config: Any) -> str:
    base = model.get_base_model() if _is_peft(model) else model
    values = config.to_dict() | {"inference_mode": True}
    values["base_model_name_or_path"] = (
        config.base_model_name_or_path or vars(base).get("name_or_path") or None
    )
    if config.task_type is None:
        values["auto_mapping"] = {
            "base_model_class": type(base).__name__,
            "parent_library": type(base).__module__,
        }
    return _as_json(
        {key: sorted(value) if isinstance(value, set) else value for key, value in values.items()}
    )


def _as_json(values: Mapping[str, Any]) -> str:
    return json.dumps(values, indent=2) + "\n"
