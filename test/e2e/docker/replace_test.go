//go:build e2e && linux

package docker_test

import "testing"

func TestAContainerInheritsNoGrantFromAnotherOfItsName(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.write("berth.yaml", ranges)
	s.startDocker("")
	s.image("echo", 80)
	const run = "docker run -d --name db -p 7150:80 echo"
	s.sh(run)
	up := s.up("--docker")
	s.reaches(s.office, "tcp 10.1.0.1:7150")
	s.sh("berth allow docker.db.shop --from 198.51.100.2 --for 1h --wait")

	t.Log("the grant outlasts a restart of Berth, unless the container was replaced meanwhile")
	up.end("TERM")
	up = s.up("--docker")
	up.Await("in step with Docker")
	s.reaches(s.outside, "tcp 198.51.100.1:7150")
	up.end("TERM")
	s.sh("docker rm -f db; " + run)
	s.up("--docker").Await("in step with Docker")
	s.reaches(s.office, "tcp 10.1.0.1:7150")
	s.isShutOut(s.outside, "tcp 198.51.100.1:7150")
	s.await("berth grants | wc -l", "^1\n")
}
