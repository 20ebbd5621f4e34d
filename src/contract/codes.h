#pragma once

#include "contract/finding.h"

// Every code that the program can report. docs/codes.md explains each one.
namespace epweave::codes {

// Files and settings, as opposed to what a source file says.

inline constexpr Code kMissingPath{"EP001", "path not found", "check the spelling of the path"};
inline constexpr Code kUnreadable{"EP002", "cannot read",
                                  "make it readable, or add it to `exclude` in the settings"};
inline constexpr Code kNotAFile{"EP003", "not a regular file",
                                "name a Python file or a folder, or pass `-` to read a stream"};
inline constexpr Code kOversizedFile{"EP004", "file too large",
                                     "split the file, or add it to `exclude` in the settings"};

inline constexpr Code kWriteFailed{
    "EP010", "cannot write",
    "the file is as it was; see that its folder is writable and has room, then run again"};
inline constexpr Code kReadOnly{"EP011", "read-only file",
                                "make it writable with `chmod u+w`, or work on a copy"};
inline constexpr Code kHardLinked{
    "EP012", "file has hard links",
    "work on a copy, or part it from its other names: `cp -p FILE new && mv new FILE`"};
inline constexpr Code kChangedSinceRead{"EP013", "file changed while epweave ran",
                                        "the other program's version was kept; run again"};
inline constexpr Code kOwnerNotKept{"EP014", "cannot keep the file's owner or attributes",
                                    "run as the file's owner, or work on a copy"};

inline constexpr Code kBadSettings{"EP020", "invalid settings",
                                   "correct it; until then the files it governs are left alone"};
inline constexpr Code kBadRules{"EP021", "invalid rules",
                                "correct the rule file, or take its folder out of `rules`"};

inline constexpr Code kGeneratedFile{
    "EP030", "file is generated from a modular file",
    "run `epweave rewrite` again after each regeneration, or work on a copy"};
inline constexpr Code kWouldChange{"EP031", "file would change",
                                   "run the same command without --check or --diff"};

inline constexpr Code kUnexpectedFailure{
    "EP099", "unexpected failure",
    "the file is as it was; unless memory ran out, please report this as a bug in epweave"};

// What the rewriter can say about a source file.

inline constexpr Code kSyntax{"EP101", "invalid syntax", "fix the Python at this place"};
inline constexpr Code kIndentation{"EP102", "broken indentation", "fix the indentation"};
inline constexpr Code kConflictMarker{
    "EP103", "merge conflict",
    "resolve this conflict; epweave resolves those that lie wholly in generated code"};
inline constexpr Code kEncoding{"EP104", "unusable encoding", "save the file as UTF-8"};
inline constexpr Code kTruncated{"EP105", "unfinished file",
                                 "close what is open, or restore the file if it was cut short"};
inline constexpr Code kLimit{"EP106", "past a size limit",
                             "move the MoE block to a smaller file or class, or exclude this file"};
inline constexpr Code kBadNotebook{"EP107", "invalid notebook",
                                   "open it in Jupyter and save it again, in format 4"};

inline constexpr Code kExpertsRead{"EP201", "experts used other than by calling them",
                                   "to batch the calls, do this inside an expert's `forward`, or "
                                   "keep what every rank needs on the block"};
inline constexpr Code kFeedback{
    "EP202", "one expert's output feeds a later one",
    "to batch the loop, take the experts' inputs from values that it does not change, and collect "
    "the outputs in a separate tensor"};
inline constexpr Code kLoopExit{
    "EP203", "the loop's exit cannot be decided before the exchange",
    "to batch the loop, decide which experts run before calling any, and return only after it"};
inline constexpr Code kLoopShape{
    "EP204", "the loop cannot be split at the expert call",
    "to batch the calls, make one in each iteration of a loop in the method itself, as `y = "
    "expert(x)` under nothing but `if` and `for`"};
inline constexpr Code kCallShape{"EP205", "the experts' arguments cannot be sent ahead",
                                 "pass a list in place of a generator, and no `keep` keyword"};
inline constexpr Code kUnevenExchanges{
    "EP206", "ranks could disagree on the number of exchanges",
    "to batch the calls, make them once for the whole batch, or loop a number of times that is "
    "fixed in __init__"};
inline constexpr Code kOwnParallelism{
    "EP207", "the block does its own expert parallelism",
    "keep one of the two: remove that communication, or add `# epweave: skip` to the class"};
inline constexpr Code kUnsupportedLayout{
    "EP208", "tokens cannot be sent to experts that are held this way",
    "move the expert computation into a module called as experts(x, index, weights), or declare a "
    "boundary with a local_compute_fn"};
inline constexpr Code kMethodShape{"EP209", "the method cannot be copied into a wrapper",
                                   "move the expert calls into a plain method of their own"};
inline constexpr Code kNameTaken{"EP210", "the class already uses one of epweave's names",
                                 "rename that member"};
inline constexpr Code kLoopState{"EP211", "a value cannot be carried across the exchange",
                                 "to batch the loop, give each iteration its own values, assigned "
                                 "on every path to the expert call"};

inline constexpr Code kEdited{
    "EP301", "generated code was edited",
    "make the change in the original method instead, then use --force to discard this edit"};
inline constexpr Code kBrokenSplit{"EP302", "half of a split method is missing or changed",
                                   "restore it from version control, or undo the split by hand"};
inline constexpr Code kNewerFormat{"EP303", "written by a newer epweave", "upgrade epweave"};
inline constexpr Code kStillReferenced{"EP304", "other code uses a generated name",
                                       "change that code first"};
inline constexpr Code kSelfCheck{"EP305", "the rewrite failed its own check",
                                 "nothing was written; please report this with the class's source"};

inline constexpr Code kDisagreement{
    "EP401", "boundaries disagree",
    "give them one compute function and one set of placements, or classes of their own"};
inline constexpr Code kNoRegion{
    "EP402", "no expert region where one was asked for",
    "set the boundary's `experts` to the attribute that holds them, or give it a "
    "`local_compute_fn`"};
inline constexpr Code kNoForward{
    "EP403", "no forward to split",
    "name the class that defines `forward`, or record the model again"};
inline constexpr Code kNeverInstalled{
    "EP404", "the function is not installed as a forward",
    "bind it in this file, in a statement of its own, with types.MethodType"};
inline constexpr Code kUnmatched{"EP405", "declaration or record matched nothing",
                                 "check the name, and that its file is among the paths given"};
inline constexpr Code kBadRecords{"EP406", "invalid records",
                                  "write them again with `python -m epweave record`"};
inline constexpr Code kRecordsUnplanned{"EP407", "the plan lacks a recorded block",
                                        "make it again with `epweave plan --records`"};

// Planning and publishing.

inline constexpr Code kBadConfig{"EP501", "invalid model config", "correct config.json"};
inline constexpr Code kBadHeader{"EP502", "invalid safetensors header",
                                 "fetch the file again, or move it out of the folder"};
inline constexpr Code kBadPlan{"EP503", "invalid plan", "write it again with `epweave plan -o`"};
inline constexpr Code kBadLoads{"EP504", "invalid loads",
                                "measure this model again with `python -m epweave report`"};
inline constexpr Code kNewerFile{"EP505", "written by a newer epweave", "upgrade epweave"};
inline constexpr Code kNoSource{
    "EP510", "the model's source was not found",
    "install a transformers that has the model, or give its file or folder with --source"};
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
inline constexpr Code kQuantised{
    "EP515", "the checkpoint is quantised",
    "give --quantize-experts if the experts stay so, or another dtype with --dtype"};
inline constexpr Code kImpossibleLayout{
    "EP520", "impossible layout", "the world is pp x dp x cp x tp, and ep divides dp x cp x tp"};
inline constexpr Code kDoesNotFit{
    "EP521", "the model does not fit",
    "use more ranks, fewer --tokens, --recompute full, --lora-rank or --quantize-experts"};
inline constexpr Code kPlanUnmatched{"EP530", "a boundary of the plan was not found",
                                     "name the file that defines it, or make the plan again"};
inline constexpr Code kForeignFiles{"EP540", "the folder holds files that epweave did not write",
                                    "move them away, or choose another folder for --out"};
inline constexpr Code kCannotPublish{"EP541", "the copy cannot be made",
                                     "the source and any earlier copy are as they were"};

// Schedules.

inline constexpr Code kBadGraph{"EP601", "invalid graph",
                                "correct the graph; docs/schedule.md describes the format"};
inline constexpr Code kBadTopology{"EP602", "impossible topology", "correct the sizes or the rank"};
inline constexpr Code kOverflow{"EP603", "a size overflows",
                                "use a shorter sequence, or fewer experts, ranks or workers"};
inline constexpr Code kBadImage{"EP604", "invalid schedule image",
                                "write it again with `epweave schedule -o`"};
inline constexpr Code kReplayFailed{"EP605", "the replay failed",
                                    "build every rank's image from the same graph and topology"};
inline constexpr Code kSplitLost{
    "EP606", "an operator lost its split",
    "make its `requires` agree with its producer's `split` and `tasks`"};

}  // namespace epweave::codes
