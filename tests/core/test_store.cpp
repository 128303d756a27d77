#include <random>

#include "store/event_reader.hpp"
#include "store/event_writer.hpp"
#include "store/record.hpp"
#include "support.hpp"
#include "view/cell_view.hpp"

using namespace xdist;
using namespace xdist::testing;

namespace
{
constexpr std::size_t small_cap = 320 * limits::kib;

event::output numbered_line(int number, std::size_t padding = 0)
{
    return {.task = 0, .stream = 0, .bytes = shared_bytes(fmt::format("{}{}", number, std::string(padding, ' ')))};
}

/// What a reader has made of a job's events.
struct reading
{
    explicit reading(const fs::path& folder) : reader(folder, event_reader::extent::all) {}

    void catch_up()
    {
        std::vector<event::any> events;
        while (reader.read(events))
        {
        }
        take(events);
    }

    void take(const std::vector<event::any>& events)
    {
        const overloaded note{[&](const event::output& one) { lines.push_back(std::stoi(one.bytes.str())); },
                              [&](const event::notice& one) { notices += one.text + '\n'; },
                              [&](const event::task_changed& one) { device = one.status.device; },
                              [](const auto& /*other*/) {}};
        for (const auto& one : events)
        {
            std::visit(note, one);
        }
    }

    event_reader reader;
    std::vector<int> lines;
    std::string notices;
    std::string device;
};

std::uintmax_t size_of_folder(const fs::path& folder)
{
    std::uintmax_t size = 0;
    for (const auto& entry : fs::directory_iterator(folder))
    {
        size += entry.file_size();
    }
    return size;
}
} // namespace

TEST_CASE("no change of a bit and no cut turns a record into another")
{
    const auto whole = to_record(7, numbered_line(42));
    for (std::size_t at = 0; at < 8 * whole.size(); ++at)
    {
        auto changed = whole;
        changed[at / 8] = static_cast<char>(static_cast<unsigned char>(changed[at / 8]) ^ (1U << (at % 8)));
        for (auto bytes : {shared_bytes(changed), shared_bytes(whole.substr(0, at / 8))})
        {
            try
            {
                const auto taken = take_record(bytes);
                REQUIRE_FALSE(taken);
            }
            catch (const protocol_error&)
            {
                continue;
            }
        }
    }
    shared_bytes bytes(whole + "rest");
    CHECK(take_record(bytes).value_or(record()).number == 7);
    CHECK(bytes.view() == "rest");
}

TEST_CASE("past the cap, a reader of any pace gets the start, the end and every state and notice, in order")
{
    for (unsigned seed = 0; seed < 12; ++seed)
    {
        std::mt19937 chance(seed);
        const scratch_folder folder;
        event_writer writer(folder.path, small_cap);
        reading eager(folder.path);
        reading slow(folder.path);
        writer.add(event::launched{.tasks = 1});
        for (int line = 0; line < 600; ++line)
        {
            writer.add(numbered_line(line, chance() % 4000));
            if (line == 100)
            {
                task_status status;
                status.device = "GPU 3";
                writer.add(event::task_changed{status});
                writer.add(event::notice{"the cause"});
            }
            if (chance() % 4 == 0 || line == 599)
            {
                writer.write();
                REQUIRE(size_of_folder(folder.path) <= small_cap);
                eager.catch_up();
            }
            if (chance() % 300 == 0)
            {
                slow.catch_up();
            }
        }
        reading late(folder.path);
        for (auto* one : {&eager, &slow, &late})
        {
            one->catch_up();
            REQUIRE(std::ranges::adjacent_find(one->lines, std::greater_equal()) == one->lines.end());
            REQUIRE((one->lines.front() == 0 && one->lines.back() == 599 && one->device == "GPU 3"));
            REQUIRE(one->notices.find("the cause") == one->notices.rfind("the cause"));
            CHECK_SAYS(one->notices, "the cause");
            REQUIRE(contains(one->notices, "missing") == (one->lines.size() < 600));
        }
        REQUIRE((eager.lines.size() == 600 && late.lines.size() < 600));
    }
}

TEST_CASE("what the disk refuses is bounded, can be read from memory, and is written later")
{
    const scratch_folder parent;
    const auto folder = parent.path / "not-there-yet";
    event_writer writer(folder, small_cap);
    writer.add(event::launched{.tasks = 1});
    for (int line = 0; line < 200; ++line)
    {
        writer.add(numbered_line(line, 1000));
        REQUIRE_THROWS_AS(writer.write(), std::system_error);
    }
    reading from_memory(folder);
    while (from_memory.reader.next_number() < writer.next_number())
    {
        shared_bytes records(writer.unwritten(from_memory.reader.next_number()));
        std::vector<event::any> events;
        from_memory.reader.read_records(records, events);
        from_memory.take(events);
    }
    CHECK((from_memory.lines.size() < 25 && from_memory.lines.back() == 199));
    CHECK_SAYS(from_memory.notices, "missing");

    fs::create_directory(folder);
    writer.write();
    reading from_disk(folder);
    from_disk.catch_up();
    CHECK(from_disk.lines == from_memory.lines);
}

TEST_CASE("after a minute a cell's panel says where its output is, and its summary does not")
{
    event_log log;
    const time_point start{1h};
    cell_view view(log, parse("nprocs=1"), {}, {}, "/the/logs", start);
    log.append(event::launched{.tasks = 1});
    const auto panel_at = [&](clock::duration age)
    {
        view.catch_up(start + age);
        return view.take_output(start + age).back().text;
    };
    CHECK_FALSE(contains(panel_at(59s), "reload"));
    CHECK_SAYS(panel_at(61s), "is all in /the/logs, and %distributed logs shows it");
    log.append(event::ended{});
    CHECK_FALSE(contains(panel_at(62s), "reload"));
}
