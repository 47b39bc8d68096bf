"""GGUF files that llama.cpp's own library writes, and edited copies of others."""

import ctypes
import os

import gguf
import llama_cpp


def quantize(source, path, recipe, *, pure=False):
    """`recipe` is a name that llama-quantize takes. With `pure`, every matrix gets its type."""
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = gguf.LlamaFileType["ALL_F32" if recipe == "F32" else f"MOSTLY_{recipe}"]
    params.allow_requantize, params.pure, params.nthread = True, pure, 1
    assert llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(path), ctypes.byref(params)) == 0
    return path


def rewritten(source, path, settings=None, tensors=None, **splitting):
    """A copy with other `settings`, where None removes one. `tensors` may change a dict of name: (data, type)."""
    reader, settings = gguf.GGUFReader(source), dict(settings or {})
    architecture = settings.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture" and key not in settings:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in settings.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    if tensors:
        tensors(stored)
    for name, (data, kind) in stored.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path
