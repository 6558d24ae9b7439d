# shellcheck shell=bash
# How the parts run the manual's first program.

with_sim_cuda=$PWD/harness/with-sim-cuda

# Prints a page's first block in that language: first_block LANGUAGE PAGE
first_block() {
    sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{/^\`\`\`\$/q;/^\`\`\`/!p}" "$2"
}

# Starts that command as the sender and as the receiver.
says_hello() {
    "$with_sim_cuda" "$@" &
    [ "$("$with_sim_cuda" "$@" receive)" = hello ]
    wait $!
}
