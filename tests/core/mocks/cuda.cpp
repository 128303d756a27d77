// The driver as seen by a process that has a context on its one GPU.
extern "C" int cuDeviceGetCount(int* count)
{
    *count = 1;
    return 0;
}

extern "C" int cuDevicePrimaryCtxGetState(int /*device*/, unsigned* flags, int* active)
{
    *flags = 0;
    *active = 1;
    return 0;
}
