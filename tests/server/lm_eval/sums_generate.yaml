task: sums_generate
dataset_path: json
dataset_kwargs: {data_files: {test: tests/server/lm_eval/sums.jsonl}}
test_split: test
doc_to_text: "{{question}}"
doc_to_target: "{{answer}}"
output_type: generate_until
generation_kwargs: {until: ["\n", "."], max_gen_toks: 4, do_sample: false}
filter_list: [{name: number, filter: [{function: regex, regex_pattern: '(\d+)'}, {function: take_first}]}]
metric_list: [{metric: exact_match}]
