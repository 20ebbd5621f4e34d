#pragma once

#include <stdexcept>
#include <string>

#include "contract/finding.h"

// EP501 to EP599: planning and publishing. docs/codes.md explains each one.
namespace epweave::codes {

inline constexpr Code kBadConfig{"EP501", "invalid model config", "correct config.json"};
inline constexpr Code kBadHeader{"EP502", "invalid safetensors header",
                                 "fetch the file again, or move it out of the folder"};
inline constexpr Code kBadPlan{"EP503", "invalid plan", "write it again with `epweave plan -o`"};
inline constexpr Code kBadLoads{"EP504", "invalid loads",
                                "measure this model again with `python -m epweave report`"};
inline constexpr Code kNewerFile{"EP505", "written by a newer epweave", "upgrade epweave"};
inline constexpr Code kNoSource{
    "EP510", "the model's source was not found",
    "give its file or folder, or that of the transformers package, with --source"};
inline constexpr Code kCannotTell{
    "EP511", "the source does not show how the model is built",
    "run `python -m epweave record` on the model, and pass the result with --records"};
inline constexpr Code kNoBoundary{"EP512", "the model has no block that can be made parallel",
                                  "run `epweave explain` on its source"};
inline constexpr Code kEstimate{
    "EP513", "a size is an estimate",
    "for exact sizes, run `python -m epweave record` on the model, and pass --records"};
inline constexpr Code kCheckpointDiffers{"EP514", "the checkpoint differs from the model",
                                         "see that config, source and checkpoint belong together"};
inline constexpr Code kImpossibleLayout{
    "EP520", "impossible layout", "the world is pp x dp x cp x tp, and ep divides dp x cp x tp"};
inline constexpr Code kDoesNotFit{
    "EP521", "the model does not fit",
    "use more ranks, --shard-dense, --pp or --tp, a narrower --dtype, or fewer --tokens"};
inline constexpr Code kPlanUnmatched{"EP530", "a boundary of the plan was not found",
                                     "name the file that defines it, or make the plan again"};
inline constexpr Code kForeignFiles{"EP540", "the folder holds files that epweave did not write",
                                    "move them away, or choose another folder for --out"};
inline constexpr Code kCannotPublish{"EP541", "the copy cannot be made",
                                     "the source and any earlier copy are as they were"};

}  // namespace epweave::codes

namespace epweave {

// Ends the planning, or the reading of one of its files.
class PlanError : public std::runtime_error {
 public:
  PlanError(const Code& code, const std::string& cause, std::string path = {},
            Location location = {})
      : std::runtime_error(cause), code_(code), path_(std::move(path)), location_(location) {}

  [[nodiscard]] Finding finding() const { return {Severity::kError, code_, location_, {}, what()}; }
  // Empty if the code that threw did not know which file it was reading.
  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  Code code_;
  std::string path_;
  Location location_;
};

}  // namespace epweave
