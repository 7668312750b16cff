"""The process that holds a WebGPU device. Its bindings are those of TVM's web runtime."""

from multiprocessing.connection import Connection
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

_STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC


def serve(connection: Connection) -> None:
    """The first request is the limits, and its reply the features; None if there is no device."""
    device = _open(connection.recv())
    connection.send(device and set(device.features))
    kernels: dict[str, tuple[Any, list[str]]] = {}
    while True:
        action, name, *arguments = connection.recv()
        try:
            if action == "compile":
                kernels[name] = _compile(device, name, *arguments)
                connection.send(None)
            else:
                connection.send(_launch(device, *kernels[name], *arguments))
        except wgpu.GPUError as error:
            connection.send(str(error))


def _open(limits: dict[str, int]) -> Any:
    # No browser runs WebGPU's core on OpenGL, which lacks float16 besides.
    set_instance_extras(backends=["Primary"])
    if not (adapters := wgpu.gpu.enumerate_adapters_sync()):
        return None
    features = list(adapters[0].features & {"shader-f16"})
    return adapters[0].request_device_sync(required_features=features, required_limits=limits)


def _compile(device: Any, name: str, source: str, bindings: list[str]) -> tuple[Any, list[str]]:
    entries = [
        {"binding": position, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
        for position, kind in enumerate(bindings)
    ]
    group = device.create_bind_group_layout(entries=entries)
    pipeline = device.create_compute_pipeline(
        layout=device.create_pipeline_layout(bind_group_layouts=[group]),
        compute={"module": device.create_shader_module(code=source), "entry_point": name},
    )
    return pipeline, bindings


def _launch(
    device: Any,
    pipeline: Any,
    bindings: list[str],
    grid: tuple[int, ...],
    contents: dict[int, bytes],
    keys: list[int],
    scalars: bytes,
) -> dict[int, bytes]:
    """`keys` says which of `contents` each binding is. The result has those that it may write."""
    create = device.create_buffer_with_data
    buffers = {key: create(data=data, usage=_STORAGE) for key, data in contents.items()}
    bound = [*(buffers[key] for key in keys), create(data=scalars, usage=wgpu.BufferUsage.UNIFORM)]
    entries = [{"binding": i, "resource": {"buffer": buffer}} for i, buffer in enumerate(bound)]
    group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
    encoder = device.create_command_encoder()
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline)
    compute.set_bind_group(0, group)
    compute.dispatch_workgroups(*grid)
    compute.end()
    device.queue.submit([encoder.finish()])
    written = (key for key, kind in zip(keys, bindings, strict=False) if kind == "storage")
    return {key: bytes(device.queue.read_buffer(buffers[key])) for key in written}
