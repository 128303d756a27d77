#include "support.hpp"
#include "text/printable.hpp"

TEST_CASE("a terminal finds nothing to act on in printable text")
{
    using xdist::printable;
    CHECK(printable("a\tb\n\u00E9\u00A0") == "a\tb\n\u00E9\u00A0");
    CHECK(printable("\x1B]0;title\a\r\x1B[2J\x7F") == R"(\x1b]0;title\x07\x0d\x1b[2J\x7f)");
    CHECK(printable("\xC2\x9B|\x9B|\xC2") == "\\x9b|\uFFFD|\uFFFD");
    CHECK(printable("\x1B[1;31mred\x1B[m\x1B[") == "red\\x1b[");
    CHECK(printable("\x1B[31mred\x1B[>4m", true) == "\x1B[31mred\\x1b[>4m");
}
