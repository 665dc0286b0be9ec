// Ending a launch that would go wrong on a card.
#pragma once

#include <sstream>
#include <string>

namespace engine {

// Sends the message as the launch's reply and ends the process, whose state is then of no use.
[[noreturn]] void report_fault(const std::string& message);

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream joined;
  (joined << ... << parts);
  return joined.str();
}

template <class... Parts>
[[noreturn]] void fault(const Parts&... parts) {
  report_fault(text(parts...));
}

}  // namespace engine
