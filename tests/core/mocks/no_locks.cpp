// Preloaded, this grants every lock, as a cluster's file system does where each machine has its own.
extern "C" int flock(int /*fd*/, int /*operation*/)
{
    return 0;
}
