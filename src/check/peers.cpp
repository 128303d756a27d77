#include "check/peers.hpp"

#include <memory>
#include <thread>

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

namespace xdist
{
namespace
{
void read_all(const descriptor& link, std::span<char> bytes)
{
    if (::recv(link.get(), bytes.data(), bytes.size(), MSG_WAITALL) != std::ssize(bytes))
    {
        throw std::runtime_error("another rank closed its connection");
    }
}

std::span<char> bytes_of(std::vector<float>& values)
{
    return {reinterpret_cast<char*>(values.data()), values.size() * sizeof(float)};
}

descriptor new_socket()
{
    return {::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "cannot open a socket"};
}
} // namespace

peers::peers(const environment& variables)
    : m_rank(std::stoi(variables.at("RANK"))), m_size(std::stoi(variables.at("WORLD_SIZE")))
{
    const auto& host = variables.at("MASTER_ADDR");
    addrinfo wanted{};
    wanted.ai_family = AF_INET;
    addrinfo* found = nullptr;
    if (::getaddrinfo(host.c_str(), variables.at("MASTER_PORT").c_str(), &wanted, &found) != 0)
    {
        throw std::runtime_error("cannot resolve " + host);
    }
    const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> address(found, freeaddrinfo);
    if (m_rank == 0)
    {
        const auto listener = new_socket();
        const int on = 1;
        ::setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
        if (::bind(listener.get(), address->ai_addr, address->ai_addrlen) != 0 || ::listen(listener.get(), m_size) != 0)
        {
            throw_errno("cannot listen on " + host);
        }
        while (std::ssize(m_links) < m_size - 1)
        {
            m_links.emplace_back(::accept(listener.get(), nullptr, nullptr), "cannot accept a rank");
        }
        return;
    }
    auto link = new_socket();
    while (::connect(link.get(), address->ai_addr, address->ai_addrlen) != 0)
    {
        if (errno != ECONNREFUSED)
        {
            throw_errno("cannot reach rank 0 at " + host);
        }
        std::this_thread::sleep_for(10ms);
        link = new_socket();
    }
    m_links.push_back(std::move(link));
}

void peers::broadcast(std::span<char> bytes) const
{
    for (const auto& link : m_links)
    {
        if (m_rank == 0)
        {
            write_all(link.get(), {bytes.data(), bytes.size()}, "cannot send to a rank");
        }
        else
        {
            read_all(link, bytes);
        }
    }
}

void peers::all_reduce(std::vector<float>& values) const
{
    std::vector<float> theirs(values.size());
    const auto own = bytes_of(values);
    for (const auto& link : m_links)
    {
        if (m_rank != 0)
        {
            write_all(link.get(), {own.data(), own.size()}, "cannot send to rank 0");
            continue;
        }
        read_all(link, bytes_of(theirs));
        std::ranges::transform(values, theirs, values.begin(), std::plus());
    }
    broadcast(own);
}
} // namespace xdist
