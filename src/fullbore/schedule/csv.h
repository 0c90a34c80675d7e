#pragma once

#include <string>
#include <string_view>

#include "fullbore/schedule/program.h"

// PyTorch's schedule files: a row for each rank, and in each cell a stage, an action and a microbatch, as in
// 2F0.
namespace fullbore::schedule {

// The verified compute actions of a file. Its communication is dropped, since the passes add their own, and
// the halves of an overlapped pair run in turn. W takes the oldest entry of its queue, whichever one the file
// names. Errors begin with `source_name`.
Program read_csv(std::string_view text, std::string_view source_name);

// The program's compute actions.
std::string write_csv(const Program& program);

}  // namespace fullbore::schedule
