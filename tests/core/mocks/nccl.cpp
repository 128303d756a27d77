// It talks to no peer: it adds what the other ranks are known to send. MOCK_FAULT is "hang", "wrong" or "duplicate".
#include <algorithm>

#include <nccl.h>
#include <unistd.h>

#include "check/pattern.hpp"
#include "setting.hpp"

struct ncclComm
{
    int ranks;
    int rank;
};

ncclResult_t ncclGetVersion(int* version)
{
    *version = 22903;
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId)
{
    uniqueId->internal[NCCL_UNIQUE_ID_BYTES - 1] = 'x';
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank)
{
    if (commId.internal[NCCL_UNIQUE_ID_BYTES - 1] != 'x')
    {
        return ncclInvalidArgument;
    }
    if (setting("MOCK_FAULT") == "duplicate")
    {
        return ncclInvalidUsage;
    }
    *comm = new ncclComm{.ranks = nranks, .rank = rank};
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t /*datatype*/,
                           ncclRedOp_t /*op*/, ncclComm_t comm, cudaStream_t /*stream*/)
{
    if (setting("MOCK_FAULT") == "hang")
    {
        ::pause();
    }
    static bool has_summed = false;
    if (std::exchange(has_summed, true))
    {
        return ncclSuccess;
    }
    auto* sum = static_cast<float*>(recvbuff);
    std::copy_n(static_cast<const float*>(sendbuff), count, sum);
    for (int other = 0; other < comm->ranks && setting("MOCK_FAULT") != "wrong"; ++other)
    {
        if (other != comm->rank)
        {
            std::transform(sum, sum + count, xdist::test_pattern(other, count).begin(), sum, std::plus());
        }
    }
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    delete comm;
    return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*result*/)
{
    return "mock NCCL error";
}
