package doctor

import "github.com/google/nftables"

// findOthers tells other firewalls by chains that they have only while they are on.
func findOthers() (found others, err error) {
	chains, err := new(nftables.Conn).ListChains()
	for _, chain := range chains {
		found.ufw = found.ufw || chain.Name == "ufw-user-input"
		found.docker = found.docker || chain.Name == "DOCKER-USER"
	}
	return found, err
}
