// Preloaded, this holds a write of the line "slow" to a file for as long as the path in MOCK_HOLD exists.
#include "setting.hpp"

#include <string_view>
#include <thread>

#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved.
extern "C" ssize_t write(int fd, const void* bytes, std::size_t size)
{
    const auto written = ::syscall(SYS_write, fd, bytes, size);
    struct stat file{};
    if (std::string_view(static_cast<const char*>(bytes), size) == "slow\n" && ::fstat(fd, &file) == 0 &&
        S_ISREG(file.st_mode))
    {
        while (::access(setting("MOCK_HOLD").c_str(), F_OK) == 0)
        {
            std::this_thread::sleep_for(std::chrono::milliseconds(10));
        }
    }
    return written;
}
