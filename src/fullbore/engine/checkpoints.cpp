#include "fullbore/engine/checkpoints.h"

#include <utility>

namespace fullbore {
namespace {

// State that was offloaded for want of memory must not all come back to wait for the disk.
constexpr int64_t kOffloadedBacklogBytes = int64_t{256} << 20;

}  // namespace

Checkpoints::Checkpoints(CheckpointOptions options, const EngineOptions& engine, const World& world)
    : options_(std::move(options)), moments_(engine.adamw.moments) {
  Mesh mesh(world, engine.layout);
  team_ = Team(mesh.connect_all("checkpoints"), engine.device);
  if (engine.offload.optimizer) fetchers_.emplace(mesh.connect_all("saving"), engine.device);
  if (options_.resume) candidates_ = list_checkpoints(options_.root, team_);
}

Json Checkpoints::resume(Engine& engine, const std::function<void(const CheckpointReader&)>& accept) {
  Json run;
  warnings_ = load_first_whole(candidates_, team_, [&](CheckpointReader& checkpoint) {
    accept(checkpoint);
    for (const Region& region : engine.state().regions(State::Purpose::Load))
      engine.state().write(region, checkpoint.read(region, moments_));
    run = checkpoint.run();
    resumed_from_ = checkpoint.step();
  });
  // Not before now, or a loss scale could stay on those ranks that found a later checkpoint whole.
  engine.restore_progress(run.at("progress"));
  return run;
}

void Checkpoints::save(Engine& engine, int64_t step, Json run, SmallFiles files) {
  if (!writer_) {
    writer_.emplace(options_.root, team_,
                    WriterOptions{.moments = moments_,
                                  .keep = options_.keep,
                                  .resumed_from = resumed_from_,
                                  .most_waiting_bytes = fetchers_ ? kOffloadedBacklogBytes : INT64_MAX,
                                  .before_commit = options_.before_commit});
  }
  run["progress"] = engine.progress();
  fetchers_.value_or(Team()).run([&] {
    writer_->save(step, std::move(run), std::move(files), engine.state().regions(State::Purpose::Save),
                  [&](const Region& region) { return engine.state().read(region); });
    return "";
  });
}

void Checkpoints::finish() {
  if (writer_) writer_->finish();
}

}  // namespace fullbore
