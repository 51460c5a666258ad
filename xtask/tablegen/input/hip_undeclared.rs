// Exports of libamdhip64 that hip_runtime_api.h does not declare: compiler-generated calls,
// hip_ext.h, graphics interop, and forms kept for older programs.
extern "C" {
    pub fn __hipRegisterFatBinary(data: *const c_void) -> *mut c_void;
    pub fn __hipUnregisterFatBinary(modules: *mut c_void);
    pub fn __hipRegisterFunction(modules: *mut c_void, hostFunction: *const c_void, deviceFunction: *const c_char, deviceName: *const c_char, threadLimit: c_uint, tid: *mut c_void, bid: *mut c_void, blockDim: *mut c_void, gridDim: *mut c_void, wSize: *mut c_void);
    pub fn __hipRegisterVar(modules: *mut c_void, var: *mut c_void, hostVar: *const c_char, deviceVar: *const c_char, ext: c_int, size: usize, constant: c_int, global: c_int);
    pub fn __hipRegisterManagedVar(hipModule: *mut c_void, pointer: *mut c_void, init_value: *mut c_void, name: *const c_char, size: usize, align: c_uint);
    pub fn __hipRegisterSurface(modules: *mut c_void, var: *mut c_void, hostVar: *const c_char, deviceVar: *const c_char, type_: c_int, ext: c_int);
    pub fn __hipRegisterTexture(modules: *mut c_void, var: *mut c_void, hostVar: *const c_char, deviceVar: *const c_char, type_: c_int, norm: c_int, ext: c_int);
    #[link_name = "_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j"]
    pub fn hipExtModuleLaunchKernel(f: hipFunction_t, globalWorkSizeX: u32, globalWorkSizeY: u32, globalWorkSizeZ: u32, localWorkSizeX: u32, localWorkSizeY: u32, localWorkSizeZ: u32, sharedMemBytes: usize, hStream: hipStream_t, kernelParams: *mut c_void, extra: *mut c_void, startEvent: hipEvent_t, stopEvent: hipEvent_t, flags: u32) -> hipError_t;
    #[link_name = "_Z24hipHccModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_"]
    pub fn hipHccModuleLaunchKernel(f: hipFunction_t, globalWorkSizeX: u32, globalWorkSizeY: u32, globalWorkSizeZ: u32, localWorkSizeX: u32, localWorkSizeY: u32, localWorkSizeZ: u32, sharedMemBytes: usize, hStream: hipStream_t, kernelParams: *mut c_void, extra: *mut c_void, startEvent: hipEvent_t, stopEvent: hipEvent_t) -> hipError_t;
    #[link_name = "_Z22hipCreateSurfaceObjectPP13__hip_surfacePK15hipResourceDesc"]
    pub fn hipCreateSurfaceObject(pSurfObject: *mut hipSurfaceObject_t, pResDesc: *const hipResourceDesc) -> hipError_t;
    #[link_name = "_Z23hipDestroySurfaceObjectP13__hip_surface"]
    pub fn hipDestroySurfaceObject(surfaceObject: hipSurfaceObject_t) -> hipError_t;
    pub fn hipGetDeviceProperties(prop: *mut c_void, deviceId: c_int) -> hipError_t;
    pub fn hipGetDevicePropertiesR0000(prop: *mut c_void, deviceId: c_int) -> hipError_t;
    pub fn hipChooseDevice(device: *mut c_int, prop: *const c_void) -> hipError_t;
    pub fn hipChooseDeviceR0000(device: *mut c_int, prop: *const c_void) -> hipError_t;
    pub fn hipGLGetDevices(pHipDeviceCount: *mut c_uint, pHipDevices: *mut c_void, hipDeviceCount: c_uint, deviceList: c_uint) -> hipError_t;
    pub fn hipGraphicsGLRegisterBuffer(resource: *mut *mut c_void, buffer: c_uint, flags: c_uint) -> hipError_t;
    pub fn hipGraphicsGLRegisterImage(resource: *mut *mut c_void, image: c_uint, target: c_uint, flags: c_uint) -> hipError_t;
    pub fn hipGetCmdName(op: c_uint) -> *const c_char;
    pub fn hipInitActivityCallback(id_callback: *mut c_void, op_callback: *mut c_void, arg: *mut c_void);
    pub fn hipEnableActivityCallback(op: c_uint, enable: bool) -> bool;
    pub fn hipRegisterTracerCallback(function: *mut c_void);
}
