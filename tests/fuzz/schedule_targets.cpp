// A graph that compiles must replay, and an image that opens must be safe to show and replay.

#include "cli/output/schedule_text.h"
#include "schedule/builder.h"
#include "schedule/image.h"
#include "schedule/replay.h"
#include "target.h"

namespace epweave::fuzz {
namespace {

using namespace schedule;

const Target kGraph("graph", [](std::string_view text) {
  const auto ranks =
      Builder(parse_graph(text), {.ep = 2, .experts = 3, .sequence = 200, .matrix_workers = 2})
          .build_all();
  try {
    require(decode_image(encode_image(ranks[1])) == ranks[1]);
    replay(ranks);
  } catch (const std::exception&) {
    require(false);
  }
});

// Few mutations would get past the checksum, so the header is made to fit.
const Target kImage("image", [](std::string_view bytes) {
  std::string image(bytes);
  if (image.size() >= kImageHeaderBytes) seal_image(image);
  const RuntimeConfig config = decode_image(image);
  require(encode_image(config) == image);
  static_cast<void>(schedule_summary(config) + schedule_json(config));
  std::vector<RuntimeConfig> ranks(std::min<std::size_t>(config.ep, 4), config);
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) ranks[rank].rank = rank;
  replay(ranks);
});

}  // namespace
}  // namespace epweave::fuzz
