#include "plan/memory.h"

#include <algorithm>
#include <array>

namespace epweave {
namespace {

// Norms, softmax and the loss work in float32, whatever the model's dtype.
constexpr double kFloatBytes = 4;
constexpr double kHalfBytes = 2;
// The loss's backward pass holds the log-probabilities, their gradient and that of the logits.
constexpr double kLogitCopies = 3;
// Sorting a row by expert and back keeps several indices, and its routing weight.
constexpr double kBytesToSortARow = 48;
// Two moments of a byte each, and for each a scale to 256 elements.
constexpr double kEightBitStateBytes = 2 * (1 + kFloatBytes / 256);

constexpr std::array<std::pair<std::string_view, double Memory::*>, 8> kParts{{
    {"weights", &Memory::weights},
    {"gradients", &Memory::gradients},
    {"optimizer", &Memory::optimizer},
    {"activations", &Memory::activations},
    {"logits", &Memory::logits},
    {"buffers", &Memory::buffers},
    {"gathered", &Memory::gathered},
    {"kv_cache", &Memory::kv_cache},
}};

double as_double(std::int64_t number) { return static_cast<double>(number); }

// With the scales: a byte to 32 elements, or a float to 128 x 128, or in bitsandbytes to 64.
double quantised_element_bytes(std::string_view format) {
  if (format == "mxfp4") return 0.5 + (1.0 / 32);
  if (format == "fp8") return 1 + (kFloatBytes / (128 * 128));
  return 0.5 + (kFloatBytes / 64);
}

// One layer on one rank, in bytes. The head and the embedding count as layers too.
struct Unit {
  double held = 0;     // This rank's shard of the weights, and of the reference model's.
  double trained = 0;  // The part of that which has gradients.
  double trained_count = 0;
  double sharded = 0;  // The whole of those weights that FSDP2 manages.
  double reduced = 0;  // The part of that which has gradients.
  double cast = 0;     // Autocast's copies of the others.
  double working = 0;  // The dequantised experts, which live only while the layer runs.
  double kept = 0;     // For the backward pass, if nothing is recomputed.
  double input = 0;
  double passing = 0;
};

class Step {
 public:
  Step(const ModelSizes& model, const ParallelDims& dims, const Workload& workload,
       const std::vector<ExpertShare>& experts, std::int64_t stage)
      : model_(model),
        dims_(dims),
        workload_(workload),
        bytes_(compute_bytes(model, workload)),
        narrowing_(bytes_ / as_double(model.element_bytes)),
        tokens_(as_double(workload.tokens)),
        // A pipeline that alternates forward and backward passes has this many under way.
        batches_(as_double(dims.pp - stage)),
        has_head_(stage == dims.pp - 1) {
    const std::int64_t end = first_layer(model, stage + 1, dims.pp);
    for (std::int64_t i = first_layer(model, stage, dims.pp); i < end; ++i) {
      layers_.push_back(layer_unit(model.layers[i], experts[i]));
      if (!model.layers[i].is_recurrent) ++cached_layers_;
    }
    embedding_ = dense_unit(stage == 0 ? model.bytes_before_layers : 0, 0);
    head_ = dense_unit(has_head_ ? model.bytes_after_layers : 0, 0);
    if (has_head_ && model.dimensions.vocabulary > 0) {
      head_.kept = stream_bytes(as_double(model.hidden_size));
    }
    at_rest_.weights = sum_with_ends(&Unit::held);
  }

  StageMemory run() {
    workload_.inference ? infer() : train();
    return result_;
  }

 private:
  [[nodiscard]] double sum(double Unit::* part) const {
    double total = 0;
    for (const Unit& layer : layers_) total += layer.*part;
    return total;
  }

  [[nodiscard]] double sum_with_ends(double Unit::* part) const {
    return embedding_.*part + head_.*part + sum(part);
  }

  // Tensor-parallel ranks each hold all of their group's tokens, except where `is_split`.
  [[nodiscard]] double tokens(bool is_split) const {
    return tokens_ * (is_split ? 1 : as_double(dims_.tp));
  }

  // A norm keeps its input in float32 and its result, and the next projection keeps its output.
  [[nodiscard]] double stream_bytes(double normed) const {
    const double each = stream_element_bytes();
    // A frozen norm needs no result, and an adapter in a wider dtype keeps a copy of its own.
    if (workload_.lora_rank > 0) {
      return tokens(dims_.sequence_parallel) * normed * std::max(kFloatBytes, each) +
             (each < kFloatBytes ? 0 : tokens(false) * normed * each);
    }
    return tokens(dims_.sequence_parallel) * normed * (std::max(kFloatBytes, each) + each) +
           tokens(false) * std::max(normed, as_double(model_.hidden_size)) * each;
  }

  // Under autocast the stream keeps the dtype of the weights.
  [[nodiscard]] double stream_element_bytes() const {
    return workload_.shard_dense ? bytes_ : as_double(model_.element_bytes);
  }

  [[nodiscard]] double logit_count() const {
    return has_head_ ? tokens(dims_.loss_parallel) * as_double(model_.dimensions.vocabulary) : 0;
  }

  void add_weights(const Holding& own, bool is_sharded, std::int64_t shards, Unit& unit) const {
    const double parts = is_sharded ? as_double(shards) : 1;
    unit.held += own.held(is_sharded ? shards : 1);
    unit.trained += own.trained / parts;
    unit.trained_count += own.trained_count / parts;
    if (is_sharded) unit.sharded += own.plain;
    if (is_sharded) unit.reduced += own.trained;
    if (!is_sharded && narrowing_ < 1) unit.cast += own.plain * narrowing_;
  }

  [[nodiscard]] Unit dense_unit(std::int64_t bytes, double adapted_width) const {
    Unit unit;
    const double tp = as_double(dims_.tp);
    add_weights(holding_of(model_, workload_, as_double(bytes) / tp, adapted_width / tp, false),
                workload_.shard_dense, dims_.dp * dims_.cp, unit);
    return unit;
  }

  [[nodiscard]] Unit layer_unit(const SizedLayer& layer, const ExpertShare& experts) const {
    const Widths& widths = layer.widths;
    Unit unit = dense_unit(layer.dense_bytes, widths.inputs + widths.outputs);
    add_weights(holding_of(model_, workload_, experts.bytes, experts.adapted_width, true),
                workload_.shard_experts, dims_.stage_size() / dims_.ep, unit);
    const double wide = std::max(kFloatBytes, bytes_);
    const double length =
        as_double(workload_.sequence_length.value_or(workload_.tokens * dims_.tp));
    const double scores = workload_.eager_attention && !layer.is_recurrent
                              ? tokens_ * as_double(model_.dimensions.heads) * length
                              : 0;
    unit.input =
        tokens(dims_.sequence_parallel) * as_double(model_.hidden_size) * stream_element_bytes();
    unit.kept = stream_bytes(widths.stream_normed) + experts.kept +
                tokens_ * (widths.inner * bytes_ + widths.inner_normed * (wide + bytes_)) +
                scores * (bytes_ < wide ? wide + bytes_ : wide);
    // Going backward, a module frees what it kept nearly as fast as it makes gradients.
    const double dense = tokens_ * widths.widest * bytes_ * (workload_.inference ? 1 : 0.5);
    const double attention = scores * (workload_.inference ? wide + 2 * bytes_ : 2 * wide);
    unit.passing = std::max({dense, attention, experts.passing + experts.buffers}) +
                   unit.input * (workload_.inference ? 3 : 1);
    if (workload_.lora_rank > 0 && bytes_ < wide) unit.kept += tokens_ * widths.inputs * wide;
    // The experts' factors are copied into the layout of a grouped product.
    const double factors = experts.adapted_width * as_double(workload_.lora_rank) * bytes_;
    if (workload_.expert_format.empty()) {
      unit.kept += factors;
    } else {
      // Quantised experts keep only the rows that arrive, and run again in the backward pass.
      unit.working = experts.bytes * narrowing_;
      unit.kept += experts.buffers / 2 - experts.kept;
      if (!workload_.inference) unit.passing += experts.kept + factors;
    }
    return unit;
  }

  void reach(std::string_view moment, Memory memory) {
    memory.moment = moment;
    if (memory.total() > result_.peak.total()) result_.peak = memory;
    for (const auto& [name, part] : kParts) {
      result_.most.*part = std::max(result_.most.*part, memory.*part);
    }
  }

  // FSDP2 keeps what lies outside the layers gathered from start to end.
  [[nodiscard]] double outer_gathered() const {
    return (embedding_.sharded + head_.sharded) * narrowing_;
  }

  // A layer's own weights, the buffer that they arrived in, and the one before that.
  [[nodiscard]] double gathered_forward(std::size_t i) const {
    const double before = i > 0 ? layers_[i - 1].sharded * narrowing_ : outer_gathered();
    return outer_gathered() + 2 * layers_[i].sharded * narrowing_ + before;
  }

  void infer() {
    Memory now = at_rest_;
    now.kv_cache = as_double(workload_.cached_tokens.value_or(workload_.tokens)) * cached_layers_ *
                   as_double(model_.dimensions.cached_width) * bytes_;
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      now.buffers = layers_[i].passing;
      now.gathered = gathered_forward(i) + layers_[i].cast + layers_[i].working;
      reach("forward", now);
    }
    now.buffers = layers_.back().input;
    now.gathered = outer_gathered() + head_.cast;
    now.logits = logit_count() * bytes_;
    reach("logits", now);
  }

  [[nodiscard]] double optimizer_state() const {
    if (workload_.optimizer == "adamw-8bit") {
      return kEightBitStateBytes * sum_with_ends(&Unit::trained_count);
    }
    return (workload_.optimizer == "sgd" ? 1 : 2) * sum_with_ends(&Unit::trained);
  }

  void train() {
    const double trained = sum_with_ends(&Unit::trained);
    const bool has_gradients = workload_.accumulate || dims_.pp > 1;
    const auto stored = workload_.recompute ? &Unit::input : &Unit::kept;
    const double one_batch = sum(stored) + head_.kept;
    Memory now = at_rest_;
    now.optimizer = optimizer_state();
    now.gradients = has_gradients ? trained : 0;
    now.activations = batches_ * one_batch;
    now.logits = logit_count() * kLogitCopies * std::max(kFloatBytes, bytes_);
    double casts = batches_ * sum(&Unit::cast);
    now.gathered = outer_gathered() + head_.cast + casts;
    reach("loss", now);

    now.logits = 0;
    now.activations -= head_.kept;
    if (!has_gradients) now.gradients += head_.trained;
    double reducing = 0;  // FSDP2's copy of the last layer's gradients.
    for (std::size_t i = layers_.size(); i-- > 0;) {
      const Unit& layer = layers_[i];
      const double next = i > 0 ? layers_[i - 1].sharded : 0;
      const double others = outer_gathered() + (head_.reduced + next) * narrowing_ + reducing +
                            (workload_.recompute ? layer.cast : casts);
      // A layer starts with all that it kept, and ends with all its gradients.
      Memory start = now;
      if (workload_.recompute) start.activations += layer.kept;
      start.buffers = layer.passing;
      start.gathered = others + 2 * layer.sharded * narrowing_ + layer.working;
      start.gradients += layer.trained;
      reach("backward", start);
      now.activations -= layer.*stored;
      if (!has_gradients) now.gradients += layer.trained;
      now.gathered = others + layer.sharded * narrowing_ + layer.reduced - reducing;
      reach("backward", now);
      casts -= layer.cast;
      reducing = layer.reduced;
    }
    now.gradients = trained;
    now.gathered = outer_gathered() + embedding_.reduced + head_.reduced + reducing;
    reach("backward", now);

    now.activations = now.gathered = 0;
    // Without fusing, AdamW takes the root of its whole second moment at once.
    if (workload_.optimizer == "adamw") now.optimizer += trained;
    reach("optimizer", now);
  }

  const ModelSizes& model_;
  const ParallelDims& dims_;
  const Workload& workload_;
  double bytes_;
  double narrowing_;  // The dtype of computing over that of the weights.
  double tokens_;
  double batches_;
  bool has_head_;
  double cached_layers_ = 0;
  std::vector<Unit> layers_;
  Unit embedding_;
  Unit head_;
  Memory at_rest_;
  StageMemory result_;
};

}  // namespace

std::vector<std::pair<std::string_view, double>> Memory::parts() const {
  std::vector<std::pair<std::string_view, double>> named;
  named.reserve(kParts.size());
  for (const auto& [name, part] : kParts) named.emplace_back(name, this->*part);
  return named;
}

double Memory::total() const {
  double sum = 0;
  for (const auto& [name, part] : kParts) sum += this->*part;
  return sum;
}

double compute_bytes(const ModelSizes& model, const Workload& workload) {
  return workload.mixed ? kHalfBytes : as_double(model.element_bytes);
}

Holding holding_of(const ModelSizes& model, const Workload& workload, double bytes,
                   double adapted_width, bool is_experts) {
  const double each = as_double(model.element_bytes);
  const bool is_quantised = is_experts && !workload.expert_format.empty();
  Holding own;
  if (is_quantised) {
    own.quantised = bytes / each * quantised_element_bytes(workload.expert_format);
  } else {
    own.plain = bytes;
  }
  if (workload.lora_rank > 0) {
    // PEFT keeps adapters in float32. With them turned off, the model is its own reference.
    own.trained_count = adapted_width * as_double(workload.lora_rank);
    own.trained = own.trained_count * std::max(kFloatBytes, each);
    own.plain += own.trained;
    return own;
  }
  if (workload.reference_model) own.copies = 2;
  own.trained = own.plain;
  own.trained_count = own.plain / each;
  return own;
}

void add_activations(const ModelSizes& model, const SizedBlock& sized, const Workload& workload,
                     double rows, ExpertShare& share) {
  // Autocast does not reach torch's grouped matrix product.
  const bool is_uncast = sized.block.form == RegionKind::kRouted && !workload.shard_experts;
  const double bytes = is_uncast ? as_double(model.element_bytes) : compute_bytes(model, workload);
  const double width = as_double(sized.block.routing.row_width);
  // A row is kept as it goes in and as it comes out.
  share.kept += rows * (bytes * (2 * width + sized.inner_width) + kBytesToSortARow);
  // These are fitted to transformers' grouped experts behind the exchange.
  const double passing = workload.inference ? 4 * width + 1.25 * sized.inner_width
                                            : 2 * width + std::max(width, sized.inner_width / 3);
  // Many routers give float32 weights. Then two gradients of the rows have that dtype, and one is
  // cast back.
  const bool is_widened = bytes < kFloatBytes && !workload.inference;
  const double widened = is_widened ? width * (2 * kFloatBytes - bytes) : 0;
  // An adapter's product lies beside the weight's own. The widest is that of gate and up together.
  const double adapted =
      workload.lora_rank > 0 ? std::max(0.0, sized.adapted_width - 2 * width) * 2 / 3 : 0;
  share.passing = std::max(share.passing, rows * (bytes * (passing + adapted) + widened));
}

StageMemory stage_memory(const ModelSizes& model, const ParallelDims& dims,
                         const Workload& workload, const std::vector<ExpertShare>& experts,
                         std::int64_t stage) {
  return Step(model, dims, workload, experts, stage).run();
}

}  // namespace epweave
