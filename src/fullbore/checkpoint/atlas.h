#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "fullbore/checkpoint/manifest.h"

namespace fullbore {

// Whether two regions of a tensor count their elements, and so their tiles, alike.
bool in_same_slice(const Region& one, const Region& other);

// Elements that follow each other in both of two regions, and where they start in each.
struct Overlap {
  int64_t in_one;
  int64_t in_other;
  int64_t count;
};

// All that two regions of a tensor have in common, however each is sliced.
void for_each_overlap(const Region& one, const Region& other,
                      const std::function<void(const Overlap&)>& visit);

// Finds where a checkpoint holds the elements of a region.
class Atlas {
 public:
  // A saved region, as the `index`-th of a part.
  struct Place {
    const SavedRegion* saved;
    size_t part;
    size_t index;
  };

  // Throws DamagedCheckpoint, naming `source`, unless the parts hold each element of their tensors exactly
  // once. They must outlive the atlas.
  Atlas(const std::vector<Part>& parts, std::string source);

  // The saved regions that overlap this one. A tensor that is absent or of another shape is a UserError.
  std::vector<Place> find(const Region& region) const;

 private:
  struct Tensor {
    std::vector<int64_t> shape;
    std::map<Slice, std::map<int64_t, Place>> slices;  // Each by offset.
    int64_t saved_elements = 0;
  };

  void add(const Place& place);

  std::string source_;
  std::map<std::string, Tensor> tensors_;
};

}  // namespace fullbore
