task: sums_likelihood
dataset_path: json
dataset_kwargs: {data_files: {test: tests/server/lm_eval/sums.jsonl}}
test_split: test
doc_to_text: "{{question}}"
doc_to_target: " {{answer}}"
output_type: loglikelihood
metric_list: [{metric: perplexity}, {metric: acc}]
