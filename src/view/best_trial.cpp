#include "view/best_trial.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <ranges>
#include <set>

namespace xdist
{
namespace
{
/// 1 if more is better, -1 if less is, and 0 if the name does not say.
int direction_of(const std::string& name)
{
    static const std::set<std::string> less{"loss", "error", "err",        "mse", "rmse", "mae",
                                            "nll",  "ppl",   "perplexity", "wer", "cer",  "fid"};
    static const std::set<std::string> more{"acc", "accuracy", "f1",  "auc",  "auroc",  "reward",
                                            "r2",  "bleu",     "iou", "dice", "recall", "precision"};
    auto plain = lowercase(name);
    std::ranges::replace(plain, '/', '_');
    const auto words = split(plain, '_');
    const auto has_one_of = [&](const std::set<std::string>& known)
    { return std::ranges::any_of(words, [&](const std::string& word) { return known.contains(word); }); };
    const int direction = static_cast<int>(has_one_of(more)) - static_cast<int>(has_one_of(less));
    return words.front() == "neg" ? -direction : direction;
}
} // namespace

std::map<std::size_t, std::string> marks_of_trials(const strings& gathered)
{
    strings names;
    std::map<std::string, std::map<std::size_t, double>> numbers;
    for (std::size_t trial = 0; trial < gathered.size(); ++trial)
    {
        for (const auto& word : split(gathered[trial], ' '))
        {
            const auto equals = word.find('=');
            double number = NAN;
            std::from_chars(word.data() + (equals == std::string::npos ? word.size() : equals + 1),
                            word.data() + word.size(), number);
            if (!std::isnan(number))
            {
                auto& of_name = numbers[word.substr(0, equals)];
                of_name.empty() ? names.push_back(word.substr(0, equals)) : void();
                of_name[trial] = number;
            }
        }
    }
    const auto telling = std::ranges::find_if(names, direction_of);
    if (names.empty())
    {
        return {};
    }
    const auto& name = telling == names.end() ? names.front() : *telling;
    const auto [lowest, highest] = std::ranges::minmax(numbers[name] | std::views::values);
    std::map<std::size_t, std::string> marks;
    const int direction = direction_of(name);
    for (const auto& [trial, number] : numbers[name])
    {
        const bool is_lowest = number == lowest && direction <= 0;
        if (lowest < highest && (is_lowest || (number == highest && direction >= 0)))
        {
            const char* const extreme = is_lowest ? "lowest" : "highest";
            marks[trial] = fmt::format("{} {}", direction == 0 ? extreme : "★ best", name);
        }
    }
    return marks;
}
} // namespace xdist
