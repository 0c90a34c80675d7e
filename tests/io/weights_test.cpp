#include <ATen/ATen.h>

#include <cstring>

#include "fullbore/base/error.h"
#include "fullbore/base/json.h"
#include "fullbore/io/safetensors.h"
#include "fullbore/io/weight_folder.h"
#include "support/device.h"
#include "support/errors.h"
#include "support/files.h"

namespace fullbore {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Key;

std::string file_of(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

std::string entry(const char* name, const char* type, const char* shape, const char* offsets) {
  return cat('"', name, R"(":{"dtype":")", type, R"(","shape":[)", shape, R"(],"data_offsets":[)", offsets,
             "]}");
}

std::string file_of_entries(const std::vector<std::string>& entries, size_t data_bytes) {
  return file_of("{" + join(entries) + "}", std::string(data_bytes, '\1'));
}

std::string file_with_tensor(const char* name) { return file_of_entries({entry(name, "U8", "2", "0,2")}, 2); }

at::Tensor counting(const TensorInfo& info) {
  const int64_t first = static_cast<unsigned char>(info.name.back());
  const int64_t count = c10::multiply_integers(info.shape);
  return at::arange(first, first + count, testing::device()).view(info.shape).to(info.type);
}

class Safetensors : public ::testing::Test {
 protected:
  SafetensorsFile open(const std::string& contents) const {
    return SafetensorsFile(folder.put("w.safetensors", contents));
  }

  testing::TempFolder folder;
};

TEST_F(Safetensors, ReadsAFileSpeltOutByHand) {
  const std::string header =
      cat("{", entry("matrix", "I16", "2,2", "2,10"), ",", entry("scalar", "BF16", "", "0,2"), ",",
          entry("empty", "F32", "3,0", "2,2"), R"(,"__metadata__":{"format":"pt"}}  )");
  const SafetensorsFile file = open(file_of(header, std::string("\xc0\x3f\1\0\2\0\0\1\xff\xff", 10)));
  EXPECT_THAT(file.tensors(), ElementsAre(Key("empty"), Key("matrix"), Key("scalar")));
  EXPECT_EQ(file.tensors().at("matrix"), (TensorInfo{"matrix", at::kShort, {2, 2}}));
  EXPECT_TRUE(file.read("matrix").equal(at::tensor({1, 2, 256, -1}).view({2, 2}).to(at::kShort)));
  EXPECT_EQ(file.read("scalar").dim(), 0);
  EXPECT_EQ(file.read("scalar").item<float>(), 1.5);
  EXPECT_THAT(file.read("empty").sizes(), ElementsAre(3, 0));
  EXPECT_ERROR(UserError, file.read("absent"), "w.safetensors has no tensor absent");
}

TEST_F(Safetensors, WritesEachTensorAlignedAndReadsItBack) {
  const std::vector<TensorInfo> tensors{{"bool", at::kBool, {3}},
                                        {"bf16", at::kBFloat16, {1, 3}},
                                        {"scalar", at::kFloat, {}},
                                        {"empty", at::kHalf, {0, 2}},
                                        {"\"é\\\n", at::kLong, {2, 2}}};
  write_safetensors(folder / "w", tensors, counting);

  const std::string contents = testing::file_contents(folder / "w");
  uint64_t length = 0;
  std::memcpy(&length, contents.data(), sizeof length);
  const Json header = Json::parse(contents.substr(8, length));
  EXPECT_EQ(header["__metadata__"].dump(), R"({"format":"pt"})");
  const SafetensorsFile file(folder / "w");
  for (const TensorInfo& info : tensors) {
    EXPECT_EQ((length + header[info.name]["data_offsets"][0].get<size_t>()) % at::elementSize(info.type), 0U);
    EXPECT_EQ(file.tensors().at(info.name), info);
    EXPECT_TRUE(file.read(info.name).equal(counting(info).cpu())) << info.name;
  }
}

TEST_F(Safetensors, WritesAViewByItsValuesAndRefusesAnotherShape) {
  at::Tensor view = at::rand({3, 2}).requires_grad_().t();
  const auto write = [&](const TensorInfo& info) {
    write_safetensors(folder / "w", std::span(&info, 1), [&](const TensorInfo&) { return view; });
  };
  write({"w", at::kFloat, {2, 3}});
  EXPECT_ERROR(InternalError, write({"w", at::kFloat, {3, 2}}), "w was announced as Float [3, 2]");
  EXPECT_TRUE(SafetensorsFile(folder / "w").read("w").equal(view));
}

TEST_F(Safetensors, NamesEachFaultOfAHeader) {
  const std::string first = entry("a", "F32", "2", "0,8");
  const std::vector<std::pair<std::string, std::string>> faults{
      {"short", "is truncated"},
      {"<!DOCTYPE html>", "is not a safetensors file"},
      {"version https://", "Git LFS pointer"},
      {file_of("{}  ", "").substr(0, 10), "its header takes 4 bytes"},
      {file_of("{,", ""), "not valid JSON"},
      {file_of("[]", ""), "not a JSON object"},
      {file_of(R"({"a":1})", ""), "tensor a needs \"dtype\""},
      {file_of(R"({"__metadata__":{"step":1}})", ""), "must map names to strings"},
      {file_of_entries({first}, 7), "is truncated"},
      {file_of_entries({first}, 9), "is too long"},
      {file_of_entries({first, entry("b", "F32", "2", "4,12")}, 12), "tensor b overlaps"},
      {file_of_entries({first, entry("b", "F32", "1", "12,16")}, 16), "tensor b follows a gap"},
      {file_of_entries({entry("a", "F31", "2", "0,8")}, 8), "unknown dtype \"F31\""},
      {file_of_entries({entry("a", "F32", "-2", "0,8")}, 8), "needs \"shape\""},
      {file_of_entries({entry("a", "F32", "2.0", "0,8")}, 8), "needs \"shape\""},
      {file_of_entries({entry("a", "F32", "3", "0,8")}, 8), "takes 12 bytes"},
      {file_of_entries({entry("a", "F32", "2", "8,0")}, 8), "its offsets are [8, 0]"},
      {file_of_entries({entry("a", "F32", "2", "8")}, 8), "its offsets are [8]"},
      {file_of_entries({entry("a", "F32", "2", "0,18446744073709551615")}, 8), "needs \"data_offsets\""},
      {file_of_entries({entry("a", "F32", "4294967296,4294967296", "0,0")}, 0), "impossible shape"},
  };
  for (const auto& fault : faults) EXPECT_ERROR(UserError, open(fault.first), fault.second);
}

TEST_F(Safetensors, ADamagedFileIsRefusedOrReadWhole) {
  const std::string whole =
      file_of_entries({entry("a", "F32", "2,3", "0,24"), entry("b", "I8", "8", "24,32")}, 32);
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    try {
      const SafetensorsFile file = open(testing::damage(whole, random));
      for (const auto& [name, info] : file.tensors()) EXPECT_NO_THROW(file.read(name));
    } catch (const UserError&) {
      ++refused;
    }
  }
  EXPECT_THAT(refused, ::testing::AllOf(::testing::Gt(1000), ::testing::Lt(2000)));
}

class Weights : public ::testing::Test {
 protected:
  WeightFolder open_with_index(const std::string& weight_map) const {
    folder.put("model.safetensors.index.json", R"({"metadata":{},"weight_map":)" + weight_map + "}");
    return WeightFolder(folder.path());
  }

  testing::TempFolder folder;
  const std::vector<TensorInfo> tensors{{"z", at::kFloat, {100}},
                                        {"a", at::kFloat, {10}},
                                        {"m", at::kBFloat16, {5, 6}},
                                        {"b", at::kFloat, {1}}};
};

TEST_F(Weights, ShardsAreWrittenInOrderOneTensorAtATime) {
  std::vector<std::string> order;
  at::Tensor previous = at::empty({});
  const auto fetch = [&](const TensorInfo& info) {
    EXPECT_EQ(previous.storage().use_count(), 1U);
    EXPECT_EQ(previous.use_count(), 1U);
    order.push_back(info.name);
    return previous = counting(info);
  };
  write_weight_folder(folder / "new/model", tensors, fetch, 100);
  EXPECT_THAT(order, ElementsAre("z", "a", "m", "b"));

  const Json index = read_json(folder / "new/model/model.safetensors.index.json");
  EXPECT_EQ(index["metadata"]["total_size"].get<int>(), 504);
  EXPECT_EQ(index["weight_map"]["m"].get<std::string>(), "model-00002-of-00003.safetensors");
  const WeightFolder weights(folder / "new/model");
  EXPECT_EQ(weights.tensors().size(), tensors.size());
  for (const TensorInfo& info : tensors) EXPECT_TRUE(weights.read(info.name).equal(counting(info).cpu()));
  EXPECT_ERROR(UserError, weights.read("absent"), "no tensor absent");
}

TEST_F(Weights, AnExportReplacesTheOneBefore) {
  folder.put("config.json", "{}");
  write_weight_folder(folder.path(), tensors, counting, 100);
  write_weight_folder(folder.path(), tensors, counting);
  EXPECT_THAT(folder.names(), ElementsAre("config.json", "model.safetensors"));
  write_weight_folder(folder.path(), tensors, counting, 400);
  EXPECT_THAT(folder.names(),
              ElementsAre("config.json", "model-00001-of-00002.safetensors",
                          "model-00002-of-00002.safetensors", "model.safetensors.index.json"));
}

TEST_F(Weights, AFullDiskLeavesNoHalfFile) {
  const testing::FileSizeLimit limit(500);
  EXPECT_ERROR(RunError, write_weight_folder(folder.path(), tensors, counting),
               "model.safetensors: File too large");
  EXPECT_THAT(folder.names(), IsEmpty());
}

TEST_F(Weights, NobodyStartsFromRandomWeightsByAccident) {
  for (const char* name : {"config.json", "training_args.bin", "tokenizer.model"}) folder.put(name, "");
  EXPECT_FALSE(WeightFolder::has_weights(folder.path()));
  EXPECT_ERROR(UserError, WeightFolder(folder.path()), "has neither model.safetensors");
  EXPECT_ERROR(UserError, WeightFolder::has_weights(folder / "absent"), "No such file");
  for (const char* name : {"pytorch_model.bin", "pytorch_model-00001-of-00002.bin", "consolidated.00.pth",
                           "model-00001-of-00002.safetensors"}) {
    folder.put(name, "");
    EXPECT_ERROR(UserError, WeightFolder::has_weights(folder.path()), name);
    fs::remove(folder / name);
  }
  folder.put("pytorch_model.bin", "");
  fs::create_symlink(folder / "lost-blob", folder / "model.safetensors");
  EXPECT_TRUE(WeightFolder::has_weights(folder.path()));
  EXPECT_ERROR(UserError, WeightFolder(folder.path()), "model.safetensors: No such file");
}

TEST_F(Weights, AShardMayBeALinkButItsNameStaysInTheFolder) {
  const testing::TempFolder blobs;
  const fs::path blob = blobs.put("blob", file_with_tensor("a"));
  fs::create_symlink(blob, folder / "shard");
  EXPECT_EQ(open_with_index(R"({"a":"shard"})").read("a").sum().item<int>(), 2);
  for (const fs::path& name : {blob, fs::relative(blob, folder.path()), fs::path()}) {
    EXPECT_ERROR(UserError, open_with_index(cat("{\"a\":", name, "}")), "not a file inside the folder");
  }
}

TEST_F(Weights, AnIndexMustMatchItsShards) {
  folder.put("shard", file_with_tensor("a"));
  EXPECT_ERROR(UserError, open_with_index(R"({"b":"shard"})"),
               "puts b in \"shard\", which has no such tensor");
  EXPECT_ERROR(UserError, open_with_index(R"({"a":"absent"})"), "absent: No such file");
  EXPECT_ERROR(UserError, open_with_index(R"({"a":7})"), "puts a in 7");
  EXPECT_ERROR(UserError, open_with_index("[]"), "needs a \"weight_map\"");
}

TEST_F(Weights, ADamagedIndexIsRefusedOrGivesTheTensorsThatWereWritten) {
  write_weight_folder(folder.path(), tensors, counting, 100);
  const std::string whole = testing::file_contents(folder / "model.safetensors.index.json");
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    folder.put("model.safetensors.index.json", testing::damage(whole, random));
    try {
      const WeightFolder weights(folder.path());
      for (const auto& [name, info] : weights.tensors())
        EXPECT_TRUE(weights.read(name).equal(counting(info).cpu()));
    } catch (const UserError&) {
      ++refused;
    }
  }
  EXPECT_THAT(refused, ::testing::AllOf(::testing::Gt(500), ::testing::Lt(1000)));
}

}  // namespace
}  // namespace fullbore
