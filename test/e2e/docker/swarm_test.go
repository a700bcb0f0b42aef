//go:build e2e && linux

package docker_test

import "testing"

// The routing mesh does not run here, so test/e2e/machine has its test.
func TestASwarmTasksHostPortIsClaimedForItsService(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.write("berth.yaml", ranges)
	s.startDocker("")
	s.image("echo", 80)
	s.up("--docker")
	// Swarm pulls no image that is named by its id.
	s.sh(`docker swarm init --advertise-addr 10.1.0.1
		docker service create --detach --no-resolve-image --name edge -p published=7151,target=80,mode=host \
			-p published=9000,target=81,mode=host $(docker images -q --no-trunc echo)`)
	s.await("berth services edge || true", "10.1.0.1:7151")
	s.reaches(s.office, "tcp 10.1.0.1:7151")
	s.isKeptFrom(s.outside, "tcp 198.51.100.1:7151")
	s.await("berth doctor || true", `docker\.edge\.1\..*9000.*port_in_no_range`)
	s.sh("docker service rm edge")
	s.await("berth claims | wc -l", "^1\n")
}
