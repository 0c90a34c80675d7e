// fullbore._schedule: the schedule layer alone, so that `fullbore schedule` answers without loading torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <utility>

#include "errors.h"
#include "fullbore/schedule/csv.h"
#include "fullbore/schedule/draw.h"
#include "fullbore/schedule/generate.h"
#include "fullbore/schedule/simulate.h"
#include "fullbore/schedule/verify.h"

namespace fullbore::schedule {
namespace {

namespace py = pybind11;
using py::literals::operator""_a;
using Triple = std::array<double, 3>;

void bind_types(py::module_& module) {
  py::enum_<Objective>(module, "Objective")
      .value("MAKESPAN", Objective::Makespan)
      .value("SPAN", Objective::Span);
  py::class_<StageCost>(module, "StageCost")
      .def(py::init([](const Triple& time, const Triple& memory) {
             return StageCost{{time[0], time[1], time[2]}, {memory[0], memory[1], memory[2]}};
           }),
           "time"_a, "memory"_a);
  py::class_<Costs>(module, "Costs").def(py::init<std::vector<StageCost>, double>(), "stages"_a, "latency"_a);
  py::class_<Program>(module, "Program")
      .def_property_readonly("ranks", &Program::ranks)
      .def_property_readonly("stages", &Program::stages)
      .def_readonly("microbatches", &Program::microbatches);
  py::class_<Timeline>(module, "Timeline")
      .def_readonly("makespan", &Timeline::makespan)
      .def_readonly("span", &Timeline::span);
}

void bind_functions(py::module_& module) {
  module.def("kinds", kinds);
  module.def("searches", searches, "kind"_a);
  module.def(
      "place_stages",
      [](std::string kind, int ranks, int chunks) {
        return place_stages({.kind = std::move(kind), .ranks = ranks, .chunks = chunks});
      },
      "kind"_a, "ranks"_a, "chunks"_a = 0);
  module.def(
      "generate",
      [](std::string kind, int ranks, int microbatches, int chunks, std::optional<Costs> costs,
         std::optional<double> memory_limit, Objective objective) {
        return generate(
            {std::move(kind), ranks, microbatches, chunks, std::move(costs), memory_limit, objective});
      },
      "kind"_a, "ranks"_a, "microbatches"_a, py::kw_only(), "chunks"_a = 0, "costs"_a = py::none(),
      "memory_limit"_a = py::none(), "objective"_a = Objective::Makespan);
  module.def("verify", py::overload_cast<const Program&, const Costs&, double>(verify), "program"_a,
             "costs"_a, "memory_limit"_a);
  module.def("simulate", simulate, "program"_a, "costs"_a);
  module.def("read_csv", read_csv, "text"_a, "source_name"_a);
  module.def("write_csv", write_csv, "program"_a);
  module.def("draw_text", draw_text, "program"_a, "costs"_a, "title"_a, "columns"_a, "colour"_a);
  module.def("draw_svg", draw_svg, "program"_a, "costs"_a, "title"_a);
}

}  // namespace
}  // namespace fullbore::schedule

PYBIND11_MODULE(_schedule, module) {
  fullbore::bindings::translate_errors();
  fullbore::schedule::bind_types(module);
  fullbore::schedule::bind_functions(module);
}
