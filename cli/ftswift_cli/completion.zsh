# Completes ftswift in zsh, after compinit. Made by: ftswift completion zsh
_ftswift_offers() {
    case $1 in
        # OFFERS
    esac
}

_ftswift() {
    local command= flag=${words[CURRENT-1]}
    (( CURRENT > 2 )) && command=${words[2]}
    [[ $command == hub ]] && (( CURRENT > 3 )) && command=hub_${words[3]}
    compset -P 1 '--*=' && flag=${IPREFIX%=}
    if [[ $PREFIX == -* ]]; then
        flag=-
    elif [[ $flag == --* ]]; then
        flag=--${${flag#--}//-/_}
    else
        flag=
    fi
    compadd -- $(_ftswift_offers "$command/$flag") || _files
}

compdef _ftswift ftswift
