//go:build e2e && linux

package machine_test

import (
	"flag"
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testkit/lab"
)

var packetTests = flag.String("packets", "", "run only the tests of test/e2e/firewall that match this pattern in the guest")

// leftOut has the tests of test/e2e/firewall that the guest does not run. It runs all others.
func leftOut() []string {
	return []string{
		// It sends no packets.
		"TestTerraformAndItsProvidersAcceptTheExport",
		// They build the released program from the repository's history.
		"TestAnUpgradeFromTheReleaseOpensAndLosesNothing",
		"TestAnAgentThatIsUpgradedFirstSaysSoAndKeepsItsRules",
		// They are slow, and about the programs more than the kernel.
		"TestServersThatHangStallNoHost",
		"TestADryRunOpensNothingAndAWaitEndsWithThePortOpen",
		"TestASingleHostBecomesTheFirstOfACluster",
		"TestAHostRunsItsWorkloadsAfterARebootWithoutTheServers",
		"TestAWorkloadDoesNotWaitForASidecarThatWaitsForTheServers",
		"TestUpFollowsAnAddressThatComesLate",
		"TestARestoreBringsBackNoGrantForAServiceThatWasRemoved",
		// Their size takes minutes under emulation.
		"TestTheLargestConfigurationIsInstalledWhole",
		"TestABlockThatIsForwardedToOtherNumbersOpensAndPassesOn",
		"TestPlayersStayWhileForgedSourcesFillTheSets",
		"TestExplainAgreesWithRealPackets",
		"TestALimitThatIsFullSaysSo",
	}
}

func TestTheFirewallOnTheGuestsKernel(t *testing.T) {
	files := t.TempDir()
	// The tests find the programs in bin, and take the directory with go.mod for the repository.
	sh(t, fmt.Sprintf(`export CGO_ENABLED=0; go test -c -tags e2e -o %[1]s/firewall.test ./test/e2e/firewall
		go build -o %[1]s/bin/ ./cmd/berth ./examples/arena; cp go.mod %[1]s; install -D %[2]s %[1]s/lib/cni/portmap`, files, lab.Peer(t, "cni/portmap")))
	g := boot(t, files)
	// A namespace gets the bridge's sysctls only with this module, which Docker and Kubernetes load.
	g.run(t, "modprobe br_netfilter")
	out, err := g.tryFor(3*patience, fmt.Sprintf("cd /mnt; CI=true %s=true BERTH_BIN=/mnt/bin BERTH_PEERS=/mnt ./firewall.test -test.v -test.timeout 25m -test.run '%s' -test.skip '^(%s)$'",
		lab.InGuest, *packetTests, strings.Join(leftOut(), "|")))
	must(t, err)
	if !strings.Contains(out, "--- PASS") {
		t.Errorf("no test ran:\n%s", out)
	}
	for line := range strings.Lines(out) {
		if strings.HasPrefix(line, "--- ") {
			t.Log(strings.TrimSpace(strings.TrimPrefix(line, "--- ")))
		}
	}
}
