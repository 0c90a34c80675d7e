#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings.h"
#include "errors.h"
#include "fullbore/checkpoint/export.h"
#include "fullbore/checkpoint/folders.h"
#include "fullbore/comm/backend.h"
#include "fullbore/comm/shared_memory.h"
#include "fullbore/engine/evaluator.h"
#include "fullbore/engine/generator.h"
#include "fullbore/engine/trainer.h"

namespace fullbore::bindings {
namespace {

namespace py = pybind11;
using namespace py::literals;

Group from_backend(c10::intrusive_ptr<c10d::Backend> backend, const std::string& device, std::string name,
                   std::vector<int> ranks) {
  return make_group(std::move(backend), at::Device(device), std::move(name), std::move(ranks));
}

Group shared_memory(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, double timeout_seconds,
                    bool strict, std::string name, std::vector<int> ranks) {
  const auto timeout =
      std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(timeout_seconds));
  return from_backend(connect_shared_memory(store, rank, size, timeout, strict), "cpu", std::move(name),
                      std::move(ranks));
}

void bind_group(py::module_& module) {
  const py::arg_v name = "name"_a = "";
  const py::arg_v ranks = "ranks"_a = std::vector<int>();
  py::class_<Group>(module, "Group")
      .def(py::init<>())
      .def_static("from_backend", from_backend, "backend"_a, "device"_a, name, ranks)
      .def_static("shared_memory", shared_memory, "store"_a, "rank"_a, "size"_a, "timeout_seconds"_a,
                  "strict"_a = false, name, ranks, WithoutGil())
      .def("all_gather", py::overload_cast<const at::Tensor&>(&Group::all_gather, py::const_), WithoutGil())
      .def("send", &Group::send, WithoutGil())
      .def("receive", &Group::receive, WithoutGil())
      .def("abort", &Group::abort, WithoutGil());
}

// Throws on, to the next translator.
void explain_lack_of_memory(std::exception_ptr thrown) {
  constexpr const char* kAdvice =
      "Out of memory. The model takes less on each rank with --zero 3, --offload, more ranks to share it, "
      "--dtype bf16 or --moments 8bit, and the activations with --recompute, smaller microbatches or shorter "
      "sequences.";
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const std::bad_alloc&) {
    throw RunError(kAdvice);
  } catch (const c10::OutOfMemoryError&) {
    throw RunError(kAdvice);
  } catch (const c10::Error& error) {
    // The CPU's allocator has no type of its own for this.
    if (error.msg().find("can't allocate memory") == std::string::npos) throw;
    throw RunError(kAdvice);
  }
}

void check_config(const std::string& path) { const HfConfig accepted(read_json(path), path); }

std::pair<int64_t, std::vector<std::string>> export_newest(const std::string& source,
                                                           const std::string& folder,
                                                           const std::optional<std::string>& dtype) {
  const Fields flags({{"--dtype", dtype ? Json(*dtype) : Json()}}, std::identity());
  const std::optional<at::ScalarType> type = flags.choice("--dtype", dtype_names());
  int64_t step = 0;
  std::vector<std::string> warnings =
      load_first_whole(checkpoints_in(source), Team(), [&](CheckpointReader& checkpoint) {
        step = checkpoint.step();
        export_checkpoint(checkpoint, folder, type);
      });
  return {step, std::move(warnings)};
}

template <class Rank>
py::class_<Rank> bind_rank(py::module_& module, const char* name) {
  const auto make = [](const std::string& settings, int rank, int world_size,
                       decltype(World::connect) connect) {
    const py::gil_scoped_release released;
    return std::make_unique<Rank>(parse_json(settings, "the settings"),
                                  World{rank, world_size, std::move(connect)});
  };
  // Its destructor joins threads, which may need the GIL to let go of a group that Python made.
  return py::class_<Rank>(module, name, py::release_gil_before_calling_cpp_dtor())
      .def(py::init(make), "settings"_a, "rank"_a, "world_size"_a, "connect"_a)
      .def("describe", &Rank::describe)
      .def("activity", &Rank::activity);
}

void bind_inference(py::module_& module) {
  bind_rank<Evaluator>(module, "Evaluator").def("run", &Evaluator::run, "on_batch"_a, WithoutGil());
  const auto make = [](const std::string& settings) {
    Settings read(parse_json(settings, "the settings"));
    const Processor processor = read.processor();
    processor.use_on_this_thread();
    return std::make_unique<Generator>(read.model(), processor.device, read.dtype());
  };
  py::class_<Generator>(module, "Generator")
      .def(py::init(make), "settings"_a)
      .def("room", &Generator::room)
      .def("extend", &Generator::extend, "tokens"_a, WithoutGil());
}

void bind_trainer(py::module_& module) {
  module.def("export_checkpoint", export_newest, "source"_a, "folder"_a, "dtype"_a = py::none(),
             WithoutGil());
  module.def("check_config", check_config, "path"_a);
  const auto export_model = [](Trainer& trainer, const std::string& folder) { trainer.export_model(folder); };
  bind_rank<Trainer>(module, "Trainer")
      .def("run", &Trainer::run, "on_step"_a, "companions"_a = SmallFiles(), WithoutGil())
      .def("request_stop", &Trainer::request_stop)
      .def("export", export_model, "folder"_a, WithoutGil())
      .def("first_gradients", &Trainer::first_gradients, WithoutGil());
}

}  // namespace
}  // namespace fullbore::bindings

PYBIND11_MODULE(_native, module) {
  fullbore::bindings::translate_errors();
  pybind11::register_local_exception_translator(fullbore::bindings::explain_lack_of_memory);
  fullbore::bindings::bind_group(module);
  fullbore::bindings::bind_optimizer(module);
  fullbore::bindings::bind_trainer(module);
  fullbore::bindings::bind_inference(module);
  fullbore::bindings::bind_planner(module);
  fullbore::bindings::bind_blocks(module);
}
