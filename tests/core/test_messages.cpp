#include "limits.hpp"
#include "messages/chunks.hpp"
#include "messages/curve.hpp"
#include "messages/rank_messages.hpp"
#include "messages/sockets.hpp"
#include "support.hpp"

using namespace xdist;

TEST_CASE("only a shallow object with a type is a message")
{
    const auto decode = [](const std::string& header) { return from_agent::decode({header, {}}); };
    const auto sent = from_agent::encode(from_agent::fetch_failed{.error = "bad \xFF"});
    CHECK(std::get<from_agent::fetch_failed>(decode(sent.header)).error == "bad �");
    for (const auto& bytes : strings{"", "[]", "{}", R"({"type":1})", R"({"type":"a")", std::string(100'000, '[')})
    {
        CHECK_THROWS_AS(decode(bytes), protocol_error);
    }
    CHECK_THROWS_WITH(decode(std::string(limits::message + 1, ' ')), doctest::Contains("size limit"));
}

TEST_CASE("a message with an unknown type, a wrong field or another version is refused by name")
{
    for (const auto& [bytes, fragment] :
         std::map<std::string, const char*>{{R"({"type":"spawn"})", "unknown type 'spawn'"},
                                            {R"({"type":"started"})", "'started' has no valid 'cell'"},
                                            {R"({"type":"started","cell":true})", "no valid 'cell'"},
                                            {R"({"type":"started","cell":4294967297})", "no valid 'cell'"},
                                            {R"({"type":"started","cell":1e99})", "not an integer"},
                                            {R"(0 {"type":"started","cell":1})", "1 frame and needs 0"},
                                            {R"({"type":"display","cell":1,"updates":""})", "0 frames and needs 1"},
                                            {R"(5 {"type":"display","cell":1,"updates":""})", "not as long as it says"},
                                            {R"({"type":"greeting","version":2})", "message version 2, not"}})
    {
        const shared_bytes line(bytes + '\n');
        const doctest::Contains expected(fragment);
        CHECK_THROWS_WITH_AS(from_rank::decode(line), expected, protocol_error);
    }
}

TEST_CASE("frames carry any bytes, however the stream is split")
{
    const std::string awkward("1 2\n{\0\xFF", 7);
    const auto one =
        from_rank::encode(from_rank::finished{.cell = 3, .value = {}, .notes = shared_bytes(awkward), .weights = {}});
    const auto stream = one.str() + one.str() + one.str();
    for (std::size_t piece = 1; piece <= stream.size(); ++piece)
    {
        message_splitter splitter;
        std::string notes;
        for (std::size_t at = 0; at < stream.size(); at += piece)
        {
            for (const auto& message : splitter.feed(stream.substr(at, piece)))
            {
                notes += std::get<from_rank::finished>(from_rank::decode(message)).notes.view();
            }
        }
        REQUIRE(notes == fmt::format("{}{}{}", awkward, awkward, awkward));
    }
    CHECK_THROWS_WITH(message_splitter().feed("99999999999 {}\n"), doctest::Contains("size limit"));
}

TEST_CASE("data in chunks arrives whole and sealed, or not at all")
{
    memory_file original;
    const auto bytes = std::string(2 * limits::mib, 'a') + "end";
    original.append(bytes);
    auto chunks = chunks_of(std::make_shared<mapping>(original.path()), 0);
    REQUIRE(chunks.size() == 3);
    chunk_receiver receiver;
    CHECK_THROWS_AS(receiver.add(chunks[1]), protocol_error);
    CHECK_FALSE((receiver.add(chunks[0]) || receiver.add(chunks[1])));
    const auto copy = receiver.add(chunks[2]);
    CHECK(read_file(copy->path()) == bytes);
    CHECK_THROWS(copy->append("more"));
    chunks[0].total = 1ULL << 60U;
    CHECK_REFUSED(receiver.add(chunks[0]), "memory is free");
}

TEST_CASE("only a peer with the job's key gets in")
{
    zmq::context_t context;
    zmq::socket_t server(context, zmq::socket_type::router);
    curve_server curve(context, server);
    server.bind("tcp://127.0.0.1:*");
    zmq::context_t other_context;
    zmq::socket_t other_server(other_context, zmq::socket_type::router);
    const auto right = split(trim(curve.credentials()), ' ');
    const auto other = split(trim(curve_server(other_context, other_server).credentials()), ' ');

    const auto gets_in = [&](const std::string& credentials)
    {
        zmq::context_t own;
        zmq::socket_t peer(own, zmq::socket_type::dealer);
        zmq::socket_t outcome(own, zmq::socket_type::pair);
        peer.set(zmq::sockopt::linger, 0);
        if (!credentials.empty())
        {
            use_credentials(peer, credentials);
        }
        zmq_socket_monitor(peer.handle(), "inproc://outcome", ZMQ_EVENT_DISCONNECTED);
        outcome.connect("inproc://outcome");
        peer.connect(server.get(zmq::sockopt::last_endpoint));
        REQUIRE(try_send(peer, from_agent::encode(from_agent::heartbeat{})));
        std::vector<zmq::pollitem_t> items{{server.handle(), 0, ZMQ_POLLIN, 0},
                                           {outcome.handle(), 0, ZMQ_POLLIN, 0},
                                           {curve.requests().handle(), 0, ZMQ_POLLIN, 0}};
        while (items[0].revents == 0 && items[1].revents == 0)
        {
            REQUIRE(zmq::poll(items, 10s) > 0);
            curve.authenticate();
        }
        zmq_socket_monitor(peer.handle(), nullptr, 0);
        message_sender sender;
        return try_receive(server, &sender).has_value();
    };
    CHECK_FALSE(gets_in(""));
    CHECK_FALSE(gets_in(join({right[0], other[1], other[2]}, " ")));
    CHECK_FALSE(gets_in(join({other[0], right[1], right[2]}, " ")));
    CHECK(gets_in(join(right, " ")));
}

TEST_CASE("shared memory holds large pieces at any offset")
{
    memory_file file;
    std::string expected;
    for (const auto size : std::to_array<std::size_t>({3, (9 * limits::mib) + 5, 8 * limits::mib, 1, 13 * limits::mib}))
    {
        std::string piece(size, '\0');
        std::ranges::generate(piece, [at = expected.size()]() mutable { return static_cast<char>(1 + (at++ % 251)); });
        file.append(piece);
        expected += piece;
    }
    file.seal();
    const mapping mapped(file.path());
    // Compared outside the macro, which would print both.
    const bool is_intact = std::string_view(mapped.data(), mapped.size()) == expected;
    CHECK(is_intact);
}
