task: sums_choice
dataset_path: json
dataset_kwargs: {data_files: {test: tests/server/lm_eval/sums.jsonl}}
test_split: test
doc_to_text: "{{question}}"
doc_to_target: "{{choices.index(answer)}}"
doc_to_choice: choices
output_type: multiple_choice
metric_list: [{metric: acc}]
