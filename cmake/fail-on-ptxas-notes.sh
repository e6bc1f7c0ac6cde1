# Runs a compiler command. ptxas reports serialised wgmma and ignored setmaxnreg (C75xx) as mere
# notes, although either ruins a kernel's speed; here they fail the build.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $output in *"(C75"*) exit 1 ;; esac
exit $status
