#include "supervisor/nodes/data_transfer.hpp"

namespace xdist
{
void data_transfer::offer(std::shared_ptr<memory_file> data)
{
    m_offered = std::move(data);
    if (m_nodes.is_remote())
    {
        m_sent_as = m_relay.send(std::make_shared<mapping>(m_offered->path()));
    }
}

void data_transfer::withdraw()
{
    if (m_sent_as != 0)
    {
        m_relay.drop(std::exchange(m_sent_as, 0));
    }
    m_offered.reset();
}

std::string data_transfer::path_for_ranks() const
{
    return m_offered && !m_nodes.is_remote() ? m_offered->path() : "";
}

int data_transfer::fetch(int process, int slot, const std::string& path)
{
    const int request = m_outbox.new_request();
    m_fetches[request].process = process;
    if (m_nodes.is_remote())
    {
        m_outbox.send(m_nodes.node_of(slot), to_agent::fetch{.request = request, .path = path});
    }
    else
    {
        map(request, path);
    }
    return request;
}

void data_transfer::take(const data_chunk& chunk)
{
    // The rest of the data still comes after a chunk has been refused.
    const auto found = m_fetches.find(chunk.request);
    if (found == m_fetches.end())
    {
        return;
    }
    try
    {
        if (const auto file = found->second.receiver.add(chunk))
        {
            map(chunk.request, file->path());
        }
    }
    catch (const std::runtime_error& error)
    {
        complete(chunk.request, nullptr, error.what());
    }
}

void data_transfer::take(const from_agent::fetch_failed& failure)
{
    complete(failure.request, nullptr, failure.error);
}

void data_transfer::map(int request, const std::string& path)
{
    try
    {
        complete(request, std::make_shared<mapping>(path), "");
    }
    catch (const std::runtime_error& error)
    {
        complete(request, nullptr, error.what());
    }
}

void data_transfer::complete(int request, std::shared_ptr<mapping> data, const std::string& problem)
{
    if (const auto fetch = m_fetches.extract(request))
    {
        m_arrivals.push_back(
            {.request = request, .process = fetch.mapped().process, .data = std::move(data), .problem = problem});
    }
}
} // namespace xdist
