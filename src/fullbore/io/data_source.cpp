#include "fullbore/io/data_source.h"

namespace fullbore {

std::vector<DataSource> read_data_sources(const Fields& settings, const std::string& key) {
  std::vector<DataSource> sources;
  const auto add_file = [&](const Fields& file, const std::string& name) {
    sources.back().files.emplace_back(file.required(name, file.text(name)));
  };
  settings.each(key, [&](const Fields& element, const std::string& name) {
    sources.emplace_back();
    if (!element.json()[name].is_object()) return add_file(element, name);
    const Fields source = element.object(name);
    source.each("files", add_file);
    sources.back().weight = source.positive("weight");
  });
  return sources;
}

}  // namespace fullbore
