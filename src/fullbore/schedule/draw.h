#pragma once

#include <string>
#include <string_view>

#include "fullbore/schedule/costs.h"
#include "fullbore/schedule/program.h"

// The compute actions of a verified program along time, with each rank's bubble rate and peak memory.
namespace fullbore::schedule {

// For a terminal of that many columns.
std::string draw_text(const Program& program, const Costs& costs, std::string_view title, int columns,
                      bool colour);

std::string draw_svg(const Program& program, const Costs& costs, std::string_view title);

}  // namespace fullbore::schedule
