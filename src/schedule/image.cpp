#include "schedule/image.h"

#include <algorithm>
#include <array>
#include <type_traits>

#include "contract/error.h"
#include "text/strings.h"

namespace epweave::schedule {
namespace {

constexpr std::string_view kMagic = "EPWSCHED";

// The CRC-32 of zlib, PNG and Ethernet.
std::uint32_t crc32(std::string_view bytes) {
  static constexpr auto kTable = [] {
    std::array<std::uint32_t, 256> table{};
    for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
      std::uint32_t value = byte;
      for (int bit = 0; bit < 8; ++bit) value = (value >> 1U) ^ ((value & 1U) * 0xEDB88320U);
      table[byte] = value;
    }
    return table;
  }();
  std::uint32_t crc = kNone32;
  for (const char byte : bytes) {
    crc = kTable[(crc ^ static_cast<unsigned char>(byte)) & 0xFFU] ^ (crc >> 8U);
  }
  return ~crc;
}

Error corrupt(std::string_view cause) {
  return {codes::kBadImage, concat("the image is corrupt: ", cause)};
}

// The one statement of the layout, which measuring, writing and reading all follow.
template <typename Value>
void visit_fields(auto& archive, Value& value) {
  using Plain = std::remove_const_t<Value>;
  const auto each = [&](auto&... fields) { (visit_fields(archive, fields), ...); };
  if constexpr (std::is_scalar_v<Plain>) {
    archive.number(value);
  } else if constexpr (std::is_same_v<Plain, Task>) {
    each(value.op, value.peer, value.worker, value.signal_rank, value.expert, value.local_expert,
         value.first_row, value.rows, value.wait_event, value.signal_event);
  } else if constexpr (std::is_same_v<Plain, TaskRange>) {
    each(value.name, value.queue, value.fill, value.first_task, value.task_count);
  } else if constexpr (std::is_same_v<Plain, RuntimeConfig>) {
    each(value.rank, value.tp, value.ep, value.top_k, value.sequence, value.tile_rows,
         value.matrix_workers, value.vector_workers, value.event_increment, value.task_count,
         value.send_rows, value.receive_rows, value.scratch_words, value.thresholds, value.tasks,
         value.queues[0], value.queues[1], value.owners, value.direction, value.graph,
         value.operators);
  } else {
    archive.length(value);
    for (auto& item : value) visit_fields(archive, item);
  }
}

struct Measurer {
  std::size_t bytes = 0;

  void number(auto value) { bytes += sizeof(value); }
  void length(const auto& /*list*/) { bytes += sizeof(std::uint32_t); }
};

struct Writer {
  char* next;

  void number(auto value) {
    for (std::size_t byte = 0; byte < sizeof(value); ++byte) {
      next[byte] = static_cast<char>(static_cast<std::uint64_t>(value) >> (8 * byte));
    }
    next += sizeof(value);
  }
  void length(const auto& list) { number(static_cast<std::uint32_t>(list.size())); }
};

struct Reader {
  std::string_view rest;

  template <typename Number>
  void number(Number& value) {
    if (rest.size() < sizeof(value)) throw corrupt("a table runs past its end");
    std::uint64_t bits = 0;
    for (std::size_t byte = 0; byte < sizeof(value); ++byte) {
      bits |= std::uint64_t{static_cast<unsigned char>(rest[byte])} << (8 * byte);
    }
    value = static_cast<Number>(bits);
    rest.remove_prefix(sizeof(value));
  }
  template <typename List>
  void length(List& list) {
    std::uint32_t count = 0;
    number(count);
    Measurer smallest;
    const typename List::value_type item{};
    visit_fields(smallest, item);
    if (count > rest.size() / smallest.bytes) throw corrupt("a table runs past its end");
    list.resize(count);
  }
};

void check_references(const RuntimeConfig& config) {
  const auto require = [](bool holds, std::string_view what) {
    if (!holds) throw corrupt(concat(what, " is out of range"));
  };
  const auto is_name = [](const std::string& name) {
    return std::ranges::all_of(name, [](char byte) { return is_word_byte(byte) || byte == '-'; });
  };
  require(is_name(config.graph), "a letter of the graph's name");
  require(static_cast<std::size_t>(config.direction) < kDirectionNames.size(), "the direction");
  require(config.rank < config.ep, "the rank");
  require(config.tasks.size() == config.task_count + std::uint64_t{1}, "the task count");
  for (const std::uint16_t owner : config.owners) require(owner < config.ep, "an expert's owner");
  for (const TaskRange& op : config.operators) {
    require(is_name(op.name) && static_cast<std::size_t>(op.queue) < kQueueNames.size() &&
                static_cast<std::size_t>(op.fill) < kFillNames.size() &&
                std::uint64_t{op.first_task} + op.task_count <= config.task_count,
            "a field of an operator");
  }
  for (const Task& task : config.tasks) {
    require(task.op == kNone16 || task.op < config.operators.size(), "a task's operator");
    require(task.peer == kNone16 || task.peer < config.ep, "a task's peer");
    require(task.expert == kNone32 || task.expert < config.owners.size(), "a task's expert");
    require(task.wait_event == kNone32 || task.wait_event < config.thresholds.size(),
            "a task's counter");
    require(task.signal_event == kNone32 ||
                (task.signal_event < config.thresholds.size() && task.signal_rank < config.ep),
            "a task's signal");
  }
  for (const auto& queue : config.queues) {
    for (const std::uint32_t task : queue) require(task < config.tasks.size(), "a queued task");
  }
}

}  // namespace

std::string encode_image(const RuntimeConfig& config) {
  Measurer measurer{kImageHeaderBytes};
  visit_fields(measurer, config);
  std::string image(measurer.bytes, '\0');
  Writer body{image.data() + kImageHeaderBytes};
  visit_fields(body, config);
  seal_image(image);
  return image;
}

void seal_image(std::string& image) {
  image.replace(0, kMagic.size(), kMagic);
  Writer header{image.data() + kMagic.size()};
  header.number(kImageVersion);
  header.number(crc32(std::string_view(image).substr(kImageHeaderBytes)));
  header.number(std::uint64_t{image.size()});
}

RuntimeConfig decode_image(std::string_view image) {
  if (!kMagic.starts_with(image.substr(0, kMagic.size()))) {
    throw Error(codes::kBadImage, concat("this is no schedule image: it does not begin ", kMagic));
  }
  if (image.size() < kImageHeaderBytes) throw Error(codes::kBadImage, "the image is truncated");
  Reader reader{image.substr(kMagic.size())};
  std::uint32_t version = 0;
  std::uint32_t checksum = 0;
  std::uint64_t size = 0;
  reader.number(version);
  reader.number(checksum);
  reader.number(size);
  if (version == 0) throw corrupt("its version is 0");
  if (version > kImageVersion) {
    throw Error(codes::kBadImage, concat("image version ", version, " needs a newer epweave"));
  }
  if (image.size() < size) {
    throw Error(codes::kBadImage,
                concat("the image is truncated: it has ", image.size(), " of ", size, " bytes"));
  }
  if (image.size() > size) throw corrupt("it is longer than it says");
  if (crc32(reader.rest) != checksum) throw corrupt("its checksum does not match");
  RuntimeConfig config;
  visit_fields(reader, config);
  if (!reader.rest.empty()) throw corrupt("bytes follow its last table");
  check_references(config);
  return config;
}

}  // namespace epweave::schedule
