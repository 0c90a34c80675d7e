#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <functional>
#include <map>

#include "bindings.h"
#include "fullbore/base/arithmetic.h"
#include "fullbore/engine/settings.h"
#include "python_block.h"

namespace fullbore::bindings {
namespace {

namespace py = pybind11;

// Python holds the data, and knows a microbatch by its number.
std::vector<nn::Microbatch> numbered(const std::vector<int64_t>& numbers) {
  std::vector<nn::Microbatch> microbatches;
  microbatches.reserve(numbers.size());
  for (const int64_t number : numbers) microbatches.push_back({.first_sample = number});
  return microbatches;
}

// One rank of fullbore.Engine. _native.pyi describes its calls.
class BlockEngine {
 public:
  BlockEngine(const std::string& settings, int rank, int size, decltype(World::connect) connect)
      : settings_(parse_json(settings, "the settings")),
        options_(settings_.engine(/*seq_len=*/1)),
        rates_(settings_.learning_rate(/*samples=*/0, /*pretrained=*/false)),
        saving_(settings_.checkpoints()),
        world_{rank, size, std::move(connect)} {
    options_.initializes = false;
  }

  double rate(int64_t step) const { return rates_.at(step); }

  std::vector<int> build(const std::string& plan_text, const std::string& parameters_text,
                         std::vector<int> rank_of_block) {
    for (const Json& spec : Json::parse(parameters_text)) {
      parameters_[spec.at("name")] = std::make_shared<Parameter>(ParameterSpec{.name = spec.at("name"),
                                                                               .shape = spec.at("shape"),
                                                                               .decays = spec.at("decays"),
                                                                               .frozen = spec.at("frozen")});
    }
    options_.schedule.rank_of_block = std::move(rank_of_block);
    engine_.emplace(make_model(Json::parse(plan_text)), nn::Microbatch(), options_, world_);
    for (Region& region : engine().state().regions(State::Purpose::Load))
      regions_[region.name].push_back(std::move(region));
    return engine().scheduler().rank_of_block();
  }

  bool holds(const std::string& name) const { return regions_.contains(name); }

  void write(const std::string& name, const at::Tensor& values) {
    const at::Tensor flat = values.flatten();
    for (const Region& region : regions_.at(name)) {
      const at::Tensor master = at::zeros({round_up(region.count, kernels::kTile)}, at::kFloat);
      master.narrow(0, 0, region.count).copy_(flat.narrow(0, region.offset, region.count));
      engine().state().write(region, {.master = master});
    }
  }

  at::Tensor gather(const std::string& name) { return engine().state().gather(*parameters_.at(name)); }

  // The loss comes in terms that are already weighted, so the step counts as one token.
  std::string step(int64_t step, double lr, const std::vector<int64_t>& microbatches, bool has_targets,
                   PythonForward forward) {
    const auto lent = lend(std::move(forward));
    return to_json(engine().step(
        {.step = step, .lr = lr, .microbatches = numbered(microbatches), .tokens = has_targets ? 1 : 0}));
  }

  double evaluate(int64_t step, const std::vector<int64_t>& microbatches, PythonForward forward) {
    const auto lent = lend(std::move(forward));
    return engine().evaluate({.step = step, .microbatches = numbered(microbatches), .tokens = 1});
  }

  std::string activity() { return engine().activity(); }

  SmallFiles newest_files() {
    SmallFiles files;
    if (checkpoints().has_one_to_resume()) {
      load_first_whole(list_checkpoints(saving_.root, Team()), Team(),
                       [&](const CheckpointReader& checkpoint) { files = checkpoint.files(); });
    }
    return files;
  }

  std::tuple<int64_t, SmallFiles, std::vector<std::string>> resume() {
    SmallFiles files;
    checkpoints().resume(engine(), [&](const CheckpointReader& checkpoint) { files = checkpoint.files(); });
    return {checkpoints().resumed_from(), std::move(files), checkpoints().warnings()};
  }

  void save(int64_t step, SmallFiles files) {
    checkpoints().save(engine(), step, Json::object(), std::move(files));
    checkpoints().finish();
  }

  void close() {
    checkpoints_.reset();
    engine_.reset();
  }

 private:
  // Only for one call: Python could not collect a cycle that runs through here.
  c10::scope_exit<std::function<void()>> lend(PythonForward forward) {
    forward_ = std::move(forward);
    return c10::make_scope_exit(std::function<void()>([this] { forward_ = nullptr; }));
  }

  nn::Model make_model(const Json& plan) const {
    std::vector<nn::Skips> skips(plan.size());
    for (int block = 0; block < std::ssize(plan); ++block) {
      for (const Json& skip : plan[block].at("skips")) {
        const nn::Skips::Outlet outlet{skip.at(0), skip.at(1)};
        skips[block].to.push_back(outlet);
        skips.at(outlet.block).from.push_back(block);
      }
    }
    nn::Model model(plan.size());
    for (int block = 0; block < std::ssize(plan); ++block) {
      const Json& names = plan[block].at("parameters");
      std::vector<std::shared_ptr<Parameter>> own(names.size());
      std::ranges::transform(names, own.begin(), [&](const Json& name) { return parameters_.at(name); });
      const Json& cost = plan[block].at("cost");
      model[block] =
          std::make_unique<PythonBlock>(plan[block].at("name"), block, own, skips[block],
                                        nn::BlockCost{cost.at(0), cost.at(1), cost.at(2)}, forward_);
    }
    return model;
  }

  Engine& engine() { return engine_.value(); }
  Checkpoints& checkpoints() {
    return checkpoints_ ? *checkpoints_ : checkpoints_.emplace(saving_, options_, world_);
  }

  Settings settings_;
  EngineOptions options_;
  LearningRate rates_;
  CheckpointOptions saving_;
  World world_;
  PythonForward forward_;
  std::map<std::string, std::shared_ptr<Parameter>> parameters_;
  std::map<std::string, std::vector<Region>> regions_;  // This rank's, by parameter.
  std::optional<Engine> engine_;
  std::optional<Checkpoints> checkpoints_;
};

py::dict as_bytes(const SmallFiles& files) {
  py::dict binary;
  for (const auto& [name, contents] : files) binary[py::str(name)] = py::bytes(contents);
  return binary;
}

template <class Work>
auto without_gil(const Work& work) {
  const py::gil_scoped_release released;
  return work();
}

void bind_pass(py::module_& module) {
  py::class_<nn::Kept>(module, "Kept").def("get", &nn::Kept::get, WithoutGil());
  py::class_<PythonPass>(module, "Pass")
      .def_readonly("block", &PythonPass::block)
      .def_property_readonly("microbatch", &PythonPass::microbatch)
      .def_property_readonly("seed", &PythonPass::seed)
      .def("stand_in", &PythonPass::stand_in)
      .def("keep", &PythonPass::keep)
      .def("linear", &PythonPass::linear, WithoutGil())
      .def("transposed_linear", &PythonPass::transposed_linear, WithoutGil())
      .def("embed", &PythonPass::embed, WithoutGil())
      .def("loss_term", &PythonPass::loss_term);
}

void bind_engine(py::module_& module) {
  const auto newest_files = [](BlockEngine& engine) {
    return as_bytes(without_gil([&] { return engine.newest_files(); }));
  };
  const auto resume = [](BlockEngine& engine) {
    const auto [step, files, warnings] = without_gil([&] { return engine.resume(); });
    return py::make_tuple(step, as_bytes(files), warnings);
  };
  py::class_<BlockEngine>(module, "BlockEngine", py::release_gil_before_calling_cpp_dtor())
      .def(py::init<const std::string&, int, int, decltype(World::connect)>())
      .def("rate", &BlockEngine::rate)
      .def("build", &BlockEngine::build, WithoutGil())
      .def("holds", &BlockEngine::holds)
      .def("write", &BlockEngine::write, WithoutGil())
      .def("gather", &BlockEngine::gather, WithoutGil())
      .def("step", &BlockEngine::step, WithoutGil())
      .def("evaluate", &BlockEngine::evaluate, WithoutGil())
      .def("activity", &BlockEngine::activity)
      .def("newest_files", newest_files)
      .def("resume", resume)
      .def("save", &BlockEngine::save, WithoutGil())
      .def("close", &BlockEngine::close, WithoutGil());
}

}  // namespace

void bind_blocks(py::module_& module) {
  bind_pass(module);
  bind_engine(module);
}

}  // namespace fullbore::bindings
