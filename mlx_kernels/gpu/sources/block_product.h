// out [tokens, outputs] = x [tokens, columns] times the transpose of data [outputs, bytes].
//
// A warp computes OUTPUTS outputs for up to TOKENS tokens, so it reads and unpacks each weight once
// for all of them. A lane sums every 32nd run of eight columns, in order, whatever the tokens.

const int tokens = x_shape[0], columns = x_shape[1], outputs = data_shape[0];
const int first_token = group_x * TOKENS, first_output = (group_y * WARPS + warp) * OUTPUTS;
if (first_output >= outputs) return;  // The whole warp.
const int count = smaller(tokens - first_token, TOKENS);

float sum[TOKENS][OUTPUTS];
UNROLL for (int t = 0; t < TOKENS; t++) {
  UNROLL for (int o = 0; o < OUTPUTS; o++) sum[t][o] = 0.0f;
}

for (int run = 0; run * 32 + lane < columns / 8; run++) {
  const int n = run * 32 + lane;
  Eight w[OUTPUTS];
  UNROLL for (int o = 0; o < OUTPUTS; o++) {
    const int output = smaller(first_output + o, outputs - 1);
    w[o] = read_weights(data + size_t(output) * data_shape[1], n, table);
  }
  UNROLL for (int t = 0; t < TOKENS; t++) {
    if (t < count) {
      const Eight input = load_eight(x + size_t(first_token + t) * columns + n * 8);
      UNROLL for (int o = 0; o < OUTPUTS; o++) {
        UNROLL for (int j = 0; j < 8; j++) {
          sum[t][o] = multiply_add(input.at[j], w[o].at[j], sum[t][o]);
        }
      }
    }
  }
}

UNROLL for (int t = 0; t < TOKENS; t++) {
  if (t < count) {
    UNROLL for (int o = 0; o < OUTPUTS; o++) {
      const float result = lane_sum<1, 32>(sum[t][o]);
      if (lane == o && first_output + o < outputs) {
        out[size_t(first_token + t) * outputs + first_output + o] = static_cast<T>(result);
      }
    }
  }
}
