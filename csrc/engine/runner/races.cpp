#include "runner/races.h"

#include <algorithm>
#include <map>

#include "runner/fault.h"

namespace engine {
namespace {

// Which tasks wait for which, through any chain. It is worked out only where it is asked for.
class Ordering {
 public:
  explicit Ordering(const TaskGraph& graph) : graph_(graph), followers_(graph.size()) {
    for (const auto& [task, successors] : graph) numbers_.emplace(task, numbers_.size());
  }

  bool is_ordered(uint32_t a, uint32_t b) { return precedes(a, b) || precedes(b, a); }

 private:
  using Set = std::vector<uint64_t>;

  bool precedes(uint32_t a, uint32_t b) {
    const size_t number = numbers_.at(b);
    return followers(a)[number / 64] >> number % 64 & 1;
  }

  // A task counts among its own followers.
  const Set& followers(uint32_t task) {
    const size_t number = numbers_.at(task);
    Set& set = followers_[number];
    if (!set.empty()) return set;
    set.resize(graph_.size() / 64 + 1);
    set[number / 64] |= uint64_t{1} << number % 64;
    for (const uint32_t successor : graph_.at(task)) {
      std::ranges::transform(set, followers(successor), set.begin(), std::bit_or{});
    }
    return set;
  }

  const TaskGraph& graph_;
  std::unordered_map<uint32_t, size_t> numbers_;
  std::vector<Set> followers_;
};

struct Run {
  uint64_t begin, end;
  uint32_t task;
  Use use;

  auto operator<=>(const Run&) const = default;
};

// The log's runs by address. Reads that come near no write are most of them, and are left out.
std::vector<Run> contested_runs(const std::vector<Access>& log) {
  // For each start of a write, the furthest end of those that start there or before.
  std::map<uint64_t, uint64_t> reach;
  for (const Access& access : log) {
    if (access.use != Use::read)
      reach[access.address] = std::max(reach[access.address], access.end());
  }
  uint64_t furthest = 0;
  for (auto& [start, end] : reach) end = furthest = std::max(furthest, end);

  std::vector<Run> runs;
  for (const Access& access : log) {
    const auto after = reach.lower_bound(access.end());
    if (after == reach.begin() || std::prev(after)->second <= access.address) continue;
    for (uint64_t i = 0, begin = access.address; i < access.count; ++i, begin += access.pitch) {
      runs.push_back({begin, begin + access.bytes, access.task, access.use});
    }
  }
  std::ranges::sort(runs);
  runs.erase(std::unique(runs.begin(), runs.end()), runs.end());
  return runs;
}

}  // namespace

void check_for_races(const TaskGraph& graph, const DeviceMemory& memory) {
  Ordering ordering(graph);
  std::vector<Run> open[3];  // For each use, the earlier runs that may reach the present one.
  for (const Run& run : contested_runs(memory.log)) {
    for (const Use use : {Use::read, Use::write, Use::add}) {
      if (use == run.use && use != Use::write) continue;  // These commute.
      auto& others = open[static_cast<int>(use)];
      std::erase_if(others, [&](const Run& other) { return other.end <= run.begin; });
      for (const Run& other : others) {
        if (ordering.is_ordered(other.task, run.task)) continue;
        const bool reads = use == Use::read || run.use == Use::read;
        fault("race on ", memory.describe(run.begin), ": ",
              reads ? "one task reads bytes that another writes" : "two tasks write the same bytes",
              ", and neither waits for the other");
      }
    }
    open[static_cast<int>(run.use)].push_back(run);
  }
}

}  // namespace engine
