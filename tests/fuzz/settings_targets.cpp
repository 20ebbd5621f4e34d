// Whatever settings, records or rule are accepted can then be used.

#include "cli/build/records_file.h"
#include "cli/settings/settings.h"
#include "engine/rewriter.h"
#include "target.h"

namespace epweave::fuzz {
namespace {

constexpr std::string_view kModel = R"(class Block(nn.Module):
    def __init__(self):
        self.experts = Experts(4)
        self.bank = nn.ModuleList(MLP() for _ in range(4))

    def forward(self, x, index, weights):
        out = self.experts(x, index, weights)
        for i, expert in enumerate(self.bank):
            out = out + expert(x[index == i])
        return out
)";

const Target kSettings("settings", [](std::string_view text) {
  static const Rewriter rewriter;
  for (const char* path : {"/p/pyproject.toml", "/p/epweave.toml"}) {
    const std::optional<Settings> settings = parse_settings(path, text);
    if (!settings) continue;
    static_cast<void>(settings->exclude.verdict("models/a/model.py", false));
    if (settings->boundaries.empty()) continue;
    static_cast<void>(rewriter.rewrite(kModel, {}, "/p/model.py", settings->boundaries));
  }
});

const Target kRecords("records", [](std::string_view text) {
  static const Rewriter rewriter;
  const auto records = std::make_shared<Records>(parse_records(text, "/p/records.json"));
  static_cast<void>(rewriter.rewrite(kModel, {.records = records}, "/p/declared_blocks.py"));
});

const Target kRule("rule", [](std::string_view text) {
  static_cast<void>(Rewriter({{"rule.toml", std::string(text)}}).rewrite(kModel, {}));
});

}  // namespace
}  // namespace epweave::fuzz
