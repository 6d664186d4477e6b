use gpuscope_format::mask_secrets;

/// Each `<...>` is a secret.
const SECRETS: &str = r#"python train.py --hf-token <abc> --lr 3
python train.py --hf_token=<abc> --api-key <k> --password <1234> -x
env WANDB_API_KEY=<0123abcd> OPENAI_KEY=<abc> DB_PASS=<abc> PGPASSWORD=<é&b> python
AWS_SECRET_ACCESS_KEY=<a/b+c> SECRET_KEY_BASE=<a1b2c3d4e5f6> hub.token=<abc> accessToken=<abc>
--db postgres://u:<pw>@host:5432/db redis://:<p@w>@host mysql://u:<p/w>@host
git clone https://<a1b2c3d4e5f6a7>@example.org/r.git
'https://example.org/a?x=1&token=<abc>&sig=<a%2F>&X-Amz-Signature=<a1b2c3d4e5f6>&y=2'
curl -H 'Authorization: Bearer <a.b>' -H "X-Api-Key: <a b>" -u me:<pw> example.org
Authorization: Basic <dTpw> and Bearer <abc>
{"api_key": "<a \" b>", "lr": 3, "password":<12>,"token": "<Abc>"}
--config "{\"secret\": \"<a b>\", \"lr\": 3}"
['train.py', '--hf-token', '<abc>', '--lr', '3']
password: <abc>
python x.py --password '<a b'"'"'c>' '--secret=<a b>' --lr 3
sh -c 'HF_TOKEN=<abc> python x.py --token '"'"'<a b>'"'"' --wandb-key <Abc1>'
bash -lc "export HF_TOKEN=<abc>; wandb login <0123456789abcdef0123> && python x.py"
srun --export=ALL,HF_TOKEN=<abc>,N=1 python
python x.py <hf_aBcDeFgHiJkLmNoPqRsTuVwXyZ> <sk-proj-a1b2c3d4e5f6g7h8i9> <AKIA0123456789ABCDEF>
--notify https://hooks.slack.com/<services/T0/B0/abc>
--password '<cut sho>"#;

const HEALTHY: &str = r#"python x.py --max-tokens 512 --tokenizer gpt2 --num-keys 4 --sort-key loss
--eos-token '</s>' --pad_token=[PAD] --token-file /run/token --use-auth-token --lr 3
--tokenizer Meta-Llama-3-8B-Instruct --max_new_token 64 --json-keys text --input_key prompt
TOKENIZERS_PARALLELISM=false PWD=/home/me HF_TOKEN=$HF_TOKEN API_KEY= python -u train.py
--password '' --use_auth_token True docker run -u 1000:1000
tcp://10.0.0.1:29500 ssh://git@example.org/r.git https://example.org:8080/a@b s3://bucket/key
void at::native::token::kernel<cub::KeyValuePair<int, float>, key::pass>(int)
hf_rotary_embedding_forward_kernel sk-learn-baseline-with-a-long-name
decode token=17, forward pass: layer_1, first token: prefill, key: 5, auth.py:12 (login)
max_split_size_mb:128,expandable_segments:True"#;

#[test]
fn secrets_are_masked_and_the_rest_is_kept() {
    for line in SECRETS.lines() {
        let pieces = line.split(['<', '>']);
        let expected = pieces.clone().step_by(2).collect::<Vec<_>>().join("***");
        assert_eq!(mask_secrets(&pieces.collect::<String>()), expected);
        assert_eq!(mask_secrets(&expected), expected);
    }
}

#[test]
fn healthy_text_is_unchanged() {
    for line in HEALTHY.lines() {
        assert_eq!(mask_secrets(line), line);
    }
}

#[test]
fn no_mix_of_fragments_panics() {
    let characters: Vec<char> = [SECRETS, HEALTHY, "é\0\u{2003}"].concat().chars().collect();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let fragment = |_| {
            let start = random.usize(..characters.len());
            characters[start..].iter().take(random.usize(1..20))
        };
        mask_secrets(&(0..6).flat_map(fragment).collect::<String>());
    }
}
