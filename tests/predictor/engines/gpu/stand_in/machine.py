"""What the stand-in counted, and another library that shares its devices."""

import ctypes
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort

from converters.converted import OVERLAP_KEY
from tests.models import load, onnx_model
from tests.predictor.engines.gpu.stand_in.building import VARIABLE

cuda = ctypes.CDLL(os.environ[VARIABLE])
cuda.stand_in_get.restype = ctypes.c_long
_HOST_TO_DEVICE, _DEVICE_TO_DEVICE = 1, 3


def overlapping(text):
    """Marked as its rewrites would mark it, so that its clones do not take turns."""
    model = onnx.load_from_string(onnx_model(text))
    onnx.helper.set_model_props(model, {OVERLAP_KEY: "true"})
    return model.SerializeToString()


# Matrix products are real on the stand-in.
DOUBLING = overlapping("(float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {2, 0, 0, 2}> { y = MatMul(x, w) }")
ENDLESS = onnx_model("""(float[N] x, int64 n) => (float[N] y) <bool go = {1}> {
    y = Loop(n, go, x) <body = step (int64 i, bool a, float[N] h) => (bool b, float[N] k) {
        b = Identity(a)
        k = Relu(h)
    }>
}""")


def count(name):
    return cuda.stand_in_get(name.encode())


def pretend(name, value):
    cuda.stand_in_set(name.encode(), ctypes.c_long(value))


def reset():
    gc.collect()
    cuda.stand_in_reset()


def on_gpu(model, *calls, device=0):
    return load(model, ("enable_use_gpu", 100, device), "disable_rewrites", *calls)


def rows(value, count=2):
    return np.full((count, 2), value, "f")


def in_a_new_thread(work, *args):
    """It has chosen no device."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work, *args).result()


def wrong_answers(models, runs):
    """Each model has its own thread, and each run its own answer."""

    def work(thread):
        values = range(thread * runs + 1, (thread + 1) * runs + 1)
        return sum((models[thread].run([rows(value, 512)])[0] != 2 * value).any() for value in values)

    with ThreadPoolExecutor(len(models)) as pool:
        return sum(pool.map(work, range(len(models))))


class Stream:
    """As Paddle's: it has only the protocol."""

    def __init__(self, device=0):
        self.address = ctypes.c_void_p()
        cuda.cudaSetDevice(device)
        cuda.cudaStreamCreate(ctypes.byref(self.address))

    def __cuda_stream__(self):
        return 0, self.address.value


class Foreign:
    """Another library's tensor on a GPU, whose work is queued on `stream`, or else on the default one."""

    def __init__(self, value, device=0, stream=None):
        self.value, self._device, self._stream = value, device, stream and stream.address

    @classmethod
    def of(cls, array, device=0, stream=None):
        cuda.cudaSetDevice(device)
        return cls(ort.OrtValue.ortvalue_from_numpy(array, "cuda", device), device, stream)

    @classmethod
    def from_dlpack(cls, tensor, stream):
        return cls(ort.OrtValue.from_dlpack(tensor.__dlpack__(stream=stream.address.value)), stream=stream)

    def write_later(self, source):
        is_array = isinstance(source, np.ndarray)
        address = source.ctypes.data if is_array else source.value.data_ptr()
        cuda.cudaSetDevice(self._device)
        cuda.cudaMemcpyAsync(
            ctypes.c_void_p(self.value.data_ptr()),
            ctypes.c_void_p(address),
            ctypes.c_size_t(self.value.tensor_size_in_bytes()),
            _HOST_TO_DEVICE if is_array else _DEVICE_TO_DEVICE,
            self._stream,
        )

    def numpy(self):
        cuda.cudaStreamSynchronize(self._stream)
        return self.value.numpy()

    def __dlpack__(self, stream=None):
        assert stream != 0, "DLPack forbids it"
        event = ctypes.c_void_p()
        cuda.cudaEventCreate(ctypes.byref(event))
        cuda.cudaEventRecord(event, self._stream)
        cuda.cudaStreamWaitEvent(ctypes.c_void_p(stream), event, 0)
        return self.value.__dlpack__()

    def __dlpack_device__(self):
        return self.value.__dlpack_device__()
