# Completes ftswift in bash. Made by: ftswift completion bash
_ftswift_offers() {
    case $1 in
        # OFFERS
    esac
}

_ftswift() {
    local current=${COMP_WORDS[COMP_CWORD]} before=("${COMP_WORDS[@]:1:COMP_CWORD-1}")
    local command=${before[0]-} flag=${COMP_WORDS[COMP_CWORD-1]}
    [[ $command == hub && -n ${before[1]-} ]] && command=hub_${before[1]}
    # bash makes a word of the sign in --flag=value.
    [[ $flag == = ]] && flag=${COMP_WORDS[COMP_CWORD-2]}
    [[ $current == = ]] && current=
    if [[ $current == -* ]]; then
        flag=-
    elif [[ $flag == --* ]]; then
        flag=${flag#--}
        flag=--${flag//-/_}
    else
        flag=
    fi
    # shellcheck disable=SC2207  # macOS has bash 3, without mapfile
    COMPREPLY=($(compgen -W "$(_ftswift_offers "$command/$flag")" -- "$current"))
}

complete -o default -F _ftswift ftswift
