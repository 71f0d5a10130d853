#include "telemetry.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "memory.h"

namespace timed {
namespace {

constexpr Time WINDOW = SECOND, PERIOD = 250 * MILLISECOND;
// A matrix product keeps the memory busy for about this share of its time.
constexpr double MEMORY_SHARE = 0.4;

// The time in which at least one stream was doing something, as spans that do not overlap.
class Spans {
    std::map<Time, Time> end_by_start;

public:
    void add(Time start, Time end) {
        if (end <= start) return;
        auto at = end_by_start.upper_bound(start);
        if (at != end_by_start.begin() && std::prev(at)->second >= start) --at;
        for (; at != end_by_start.end() && at->first <= end; at = end_by_start.erase(at)) {
            start = std::min(start, at->first);
            end = std::max(end, at->second);
        }
        end_by_start[start] = end;
    }

    double percent_of_window(Time until) {
        std::erase_if(end_by_start, [&](auto &span) { return span.second < until - WINDOW; });
        Time sum = 0;
        for (auto [start, end] : end_by_start)
            sum += std::max<Time>(0, std::min(end, until) - std::max(start, until - WINDOW));
        return 100.0 * sum / WINDOW;
    }
};

Spans &busy = *new Spans, &computing = *new Spans;

}  // namespace

void note_activity(Kind kind, Time start, std::optional<Time> end) {
    if (kind == Kind::OTHER) return;
    busy.add(start, end.value_or(now()));
    // Of a kernel that was stuck, only the end is work.
    if (kind == Kind::COMPUTE && end) computing.add(start < now() - WINDOW ? now() : start, *end);
}

Readings readings_due() {
    static Time last;
    if (now() - last < PERIOD) return {};
    last = now();
    using std::to_string;
    double compute = computing.percent_of_window(last);
    return {
        {"busy_percent", to_string(lround(busy.percent_of_window(last)))},
        {"memory_busy_percent", to_string(lround(compute * MEMORY_SHARE))},
        {"gpm_2", to_string(compute)},
        {"used_bytes", to_string(used_bytes())},
        {"free_bytes", to_string(free_bytes())},
        {"processes", to_string(getpid()) + " " + to_string(used_bytes())},
    };
}

void publish(const Readings &readings) {
    static Readings &published = *new Readings;
    for (auto &[key, value] : readings) {
        if (published[key] == value) continue;
        std::string path = node_path("nvml/" + std::to_string(gpu_index()) + "/" + key);
        std::string next = path + "." + std::to_string(getpid());
        FILE *file = fopen(next.c_str(), "we");
        if (!file) return;
        fputs((published[key] = value).c_str(), file);
        fclose(file);
        rename(next.c_str(), path.c_str());
    }
}

}  // namespace timed
