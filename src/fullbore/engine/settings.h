#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "fullbore/base/fields.h"
#include "fullbore/engine/checkpoints.h"
#include "fullbore/engine/engine.h"
#include "fullbore/engine/feed.h"
#include "fullbore/engine/processor.h"
#include "fullbore/io/samples.h"
#include "fullbore/models/decoder.h"
#include "fullbore/optim/learning_rate.h"

namespace fullbore {

// Of a setting's key.
std::string flag_name(const std::string& key);
// As --dtype and --offload spell them.
Choices<at::ScalarType> dtype_names();
Choices<bool Offload::*> offload_names();

struct ValidationOptions {
  std::vector<DataSource> data;
  int64_t every;  // Steps. It also follows the last.
  int64_t most_samples;
};

// The settings of `fullbore train` and `eval`: a JSON object with a key for each flag. This is where they get
// their defaults and are checked. Some defaults depend on the model and some on the data, so they are read
// part by part.
class Settings {
 public:
  explicit Settings(Json given);

  std::filesystem::path model();
  std::filesystem::path out();
  std::vector<DataSource> data();
  at::Device device();
  Processor processor();
  at::ScalarType dtype();
  Layout layout();

  BatchShape batch_shape(int64_t seq_len) { return {batch_size(), micro_batch_size(seq_len)}; }
  DecoderConfig decoder(DecoderConfig model);
  SampleOptions sampling(const DecoderConfig& model);
  LearningRate learning_rate(int64_t samples, bool pretrained);
  EngineOptions engine(int64_t seq_len);
  CheckpointOptions checkpoints();
  std::optional<ValidationOptions> validation(int64_t steps);
  int64_t most_samples(const std::string& key);

  // Once all parts have been read: checks that each key was known to one of them.
  void refuse_unknown() const;
  // Every setting that has been read, with its value.
  const Json& resolved() const { return resolved_; }

 private:
  template <class Value>
  Value settle(const std::string& key, std::optional<Value> given, Value otherwise);
  template <class Value>
  Value settle_choice(const std::string& key, const Choices<Value>& choices, Value otherwise);
  int64_t integer(const std::string& key, int64_t least, int64_t otherwise, int64_t most = INT32_MAX);
  double number(const std::string& key, double otherwise);
  bool flag(const std::string& key, bool otherwise);

  uint64_t seed();
  int64_t batch_size();
  int64_t micro_batch_size(int64_t seq_len);
  int64_t steps(int64_t samples);
  ScheduleOptions schedule(int pp);
  Sharding sharding(int dp);
  Offload offload();
  AdamWOptions adamw(at::ScalarType dtype);
  Stress stress();

  Fields given_;
  Json resolved_;
};

}  // namespace fullbore
