"""The parameters of the libcuda functions that tilekit calls. Each returns a status."""

from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

_Handle = c_uint64
"""A context, stream, event, kernel or device address. Unlike c_void_p, it reads null as 0."""
_INT, _HANDLE = POINTER(c_int), POINTER(_Handle)
_OPTIONS = c_void_p, c_void_p, c_uint

PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_INT,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (_INT,),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (_INT, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_HANDLE, c_int),
    "cuCtxGetCurrent": (_HANDLE,),
    "cuCtxSetCurrent": (_Handle,),
    "cuCtxGetDevice": (_INT,),
    "cuCtxPushCurrent_v2": (_Handle,),
    "cuCtxPopCurrent_v2": (_HANDLE,),
    "cuLibraryLoadData": (_HANDLE, c_char_p, *_OPTIONS, *_OPTIONS),
    "cuLibraryGetKernel": (_HANDLE, _Handle, c_char_p),
    "cuKernelGetFunction": (_HANDLE, _Handle),
    "cuKernelGetLibrary": (_HANDLE, _Handle),
    "cuLibraryUnload": (_Handle,),
    "cuPointerGetAttribute": (_INT, c_int, _Handle),
    "cuMemAlloc_v2": (_HANDLE, c_size_t),
    "cuMemFree_v2": (_Handle,),
    "cuMemAllocAsync": (_HANDLE, c_size_t, _Handle),
    "cuMemFreeAsync": (_Handle, _Handle),
    "cuMemcpyAsync": (_Handle, _Handle, c_size_t, _Handle),
    "cuMemcpyHtoDAsync_v2": (_Handle, c_char_p, c_size_t, _Handle),
    "cuMemsetD8Async": (_Handle, c_ubyte, c_size_t, _Handle),
    "cuStreamCreate": (_HANDLE, c_uint),
    "cuStreamDestroy_v2": (_Handle,),
    "cuStreamSynchronize": (_Handle,),
    "cuStreamWaitEvent": (_Handle, _Handle, c_uint),
    "cuStreamIsCapturing": (_Handle, _INT),
    "cuStreamGetCaptureInfo_v3": (_Handle, _INT, c_void_p, _HANDLE, c_void_p, c_void_p, c_void_p),
    "cuUserObjectCreate": (_HANDLE, c_void_p, c_void_p, c_uint, c_uint),
    "cuGraphRetainUserObject": (_Handle, _Handle, c_uint, c_uint),
    "cuStreamBeginCapture_v2": (_Handle, c_int),
    "cuStreamEndCapture": (_Handle, _HANDLE),
    "cuGraphInstantiateWithFlags": (_HANDLE, _Handle, c_uint64),
    "cuGraphLaunch": (_Handle, _Handle),
    "cuGraphExecDestroy": (_Handle,),
    "cuGraphDestroy": (_Handle,),
    "cuThreadExchangeStreamCaptureMode": (_INT,),
    "cuEventCreate": (_HANDLE, c_uint),
    "cuEventRecord": (_Handle, _Handle),
    "cuEventRecordWithFlags": (_Handle, _Handle, c_uint),
    "cuEventElapsedTime_v2": (POINTER(c_float), _Handle, _Handle),
    "cuEventQuery": (_Handle,),
    "cuEventDestroy_v2": (_Handle,),
}
